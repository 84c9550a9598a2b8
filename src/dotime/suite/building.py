"""Provides `build`, which makes a suite by running a simulator for one part at a time."""

from collections.abc import Callable, Iterable, Mapping, Sized
from functools import partial
from itertools import islice
from typing import Any

import numpy as np

from dotime.core.episode import Episode
from dotime.core.numbers import whole_number
from dotime.errors import UsageError
from dotime.files import StrPath
from dotime.format.manifest import MAX_SHARDS
from dotime.format.shards import ARMS
from dotime.format.writer import Content
from dotime.importers.arrays import read_arrays
from dotime.places import StorageOptions, place_of
from dotime.store.cache import cache_root
from dotime.suite.benchmark_suite import BenchmarkSuite, suite_over
from dotime.suite.on_demand import DEFAULT_VERSION, default_name
from dotime.suite.saving import SuiteLabels
from dotime.views.selection import Selection
from dotime.writing.destination import Destination
from dotime.writing.simulated import SimulatedParts
from dotime.writing.writer import write_suite


def build(
    make: Callable[[Any], Mapping[str, Any] | Iterable[Episode]],
    parts: int | Iterable[Any],
    out: StrPath,
    *,
    name: str | None = None,
    version: str = DEFAULT_VERSION,
    license: str | None = None,
    description: str | None = None,
    workers: int = 1,
    executor: Any = None,
    overwrite: bool = False,
    cache_dir: StrPath | None = None,
    storage_options: StorageOptions = None,
) -> BenchmarkSuite:
    """Run a simulator in parts, and store all its episodes as one suite.

    A part is the batch of episodes from one call of `make`. The suite appears only once it is
    complete, and is the same for any number of workers. If the build fails or is killed, repeat the
    call to resume it. A resumed build first makes some finished parts again (all of them, if there
    are at most eight), and stops if they come out differently.

    Args:
        make: A function that takes a part, and returns either a dict of arguments for `from_arrays`
            or an iterable of Episodes. It must seed its random numbers from the part. A few
            thousand episodes for each part work best, and a part may be empty.
        parts: The number of parts, in which case `make` is called with 0, 1, 2 and so on. Or an
            iterable of the values to pass to `make`, such as seeds or settings.
        out: The suite's folder, or an fsspec URL. Every worker must be able to write there.
        name: The suite's name. It defaults to the last component of `out`.
        version: The suite's version.
        license: The suite's licence, such as "CC-BY-4.0". By default it has none.
        description: A description of the data.
        workers: The number of processes, each of which uses one core.
        executor: A `concurrent.futures` executor or a Dask client to use instead of `workers`.
        overwrite: Replace a suite that is already at `out`, once the new one is complete.
        cache_dir: The cache folder. It defaults to $DOTIME_CACHE, or else ~/.cache/dotime.
        storage_options: Options for fsspec, such as credentials, if `out` is a URL.

    Returns:
        The suite, with the episodes in the order of the parts.

    Raises:
        DataError: A part failed, has an invalid episode, repeats another part's runs, or gives a
            unit the same number as another part does. The message names the part.
        UsageError: `out` is already in use, or `make` no longer reproduces the finished parts.
        StorageError: The disk is full. The finished parts are kept.

    Example:
        >>> def make(part):
        ...     runs = np.random.default_rng(part).normal(size=(100, 20, 2))
        ...     driven = np.zeros(runs.shape, bool)
        ...     driven[:, 15:, 0] = True
        ...     return dict(x_int=runs, driven=driven, var_names=["dose", "level"])
        >>> dotime.build(make, 3, "noise", license="CC0-1.0")
        BenchmarkSuite(noise@1.0.0, 300 episodes, float64)
    """
    if not callable(make):
        raise UsageError(f"make must be a function of the part, not {type(make).__name__}")
    place = place_of(out, storage_options)
    labels = SuiteLabels(
        name or default_name(place.path or str(place)), version, license, description
    )
    simulated = SimulatedParts(
        values=_values(parts),
        notes={} if description is None else {"description": description},
        make=partial(_content, make),
        workers=workers,
        executor=executor,
    )
    destination = Destination(place, cache_root(cache_dir), overwrite)
    stored = write_suite(simulated, destination, labels.header("", version))
    return suite_over(Selection.whole(stored))


def _values(parts: Any) -> Any:
    is_count = isinstance(parts, str) or not np.iterable(parts)
    values = range(whole_number("the number of parts", parts, 1)) if is_count else parts
    # The iterable may be endless. One part too many is enough for the writer to refuse it.
    values = list(islice(values, MAX_SHARDS + 1))
    if not values:
        raise UsageError("parts is empty")
    return values


def _content(make: Callable[[Any], Any], part: Any) -> Content:
    made = make(part)
    if isinstance(made, Mapping):
        return [] if _has_no_episodes(made) else read_arrays(made)
    if not isinstance(made, Iterable):
        raise _not_episodes(made)
    return map(_episode, made)


def _has_no_episodes(arguments: Mapping[str, Any]) -> bool:
    """Tell whether the arrays are empty, as when the simulator rejects all of a part's runs."""
    arms = [arguments[name] for name in ARMS if arguments.get(name) is not None]
    return bool(arms) and all(
        isinstance(arm, Sized) and np.iterable(arm) and not len(arm) for arm in arms
    )


def _episode(made: Any) -> Episode:
    if not isinstance(made, Episode):
        raise _not_episodes(made)
    return made


def _not_episodes(made: Any) -> UsageError:
    return UsageError(
        f"make must give a dict of from_arrays' arguments, or Episodes, not {type(made).__name__}"
    )
