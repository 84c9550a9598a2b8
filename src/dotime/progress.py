"""Progress bars, shown on a terminal or in a notebook and nowhere else."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager


@contextmanager
def progress(
    label: str, total: int, unit: str, *, wait: float = 0
) -> Iterator[Callable[[int], object]]:
    """Yield a function that advances the bar, which appears after `wait` seconds."""
    is_watched = (sys.stderr and sys.stderr.isatty()) or "ipykernel" in sys.modules
    if not is_watched:
        yield lambda _: None
        return
    from tqdm import tqdm

    in_bytes = unit == "B"
    with tqdm(
        desc=label, total=total, unit=unit, unit_scale=in_bytes, leave=False, delay=wait
    ) as bar:
        yield bar.update
