"""Progress bars, shown on a terminal or in a notebook and nowhere else."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager


@contextmanager
def progress(label: str, total: int, unit: str) -> Iterator[Callable[[int], object]]:
    """Yield a function that advances the bar. A job of one step gets no bar."""
    is_watched = (sys.stderr and sys.stderr.isatty()) or "ipykernel" in sys.modules
    if total == 1 or not is_watched:
        yield lambda _: None
        return
    from tqdm import tqdm

    with tqdm(desc=label, total=total, unit=unit, unit_scale=unit == "B", leave=False) as bar:
        yield bar.update
