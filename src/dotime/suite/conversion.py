"""Making suites from files, frames and arrays."""

import glob
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from dotime.core.numbers import flag
from dotime.errors import NotFoundError, UsageError
from dotime.files import StrPath, path_text, require_local
from dotime.format.manifest import folder_name, is_suite_folder
from dotime.importers.arrays import read_arrays
from dotime.importers.choice import import_paths
from dotime.places import Folder, StorageOptions, place_of
from dotime.store.cache import cache_root
from dotime.suite.benchmark_suite import BenchmarkSuite, suite_over
from dotime.suite.on_demand import DEFAULT_VERSION, default_name
from dotime.tables.keys import listed
from dotime.views.source import Source
from dotime.writing.destination import Destination, temporary_destination
from dotime.writing.parts import Parts
from dotime.writing.writer import write_suite


def convert(
    sources: StrPath | Iterable[StrPath],
    *,
    name: str | None = None,
    version: str = DEFAULT_VERSION,
    out: StrPath | None = None,
    overwrite: bool = False,
    skip_bad: bool = False,
    interventions: Any = None,
    queries: Any = None,
    episodes: Any = None,
    columns: Mapping[str, str] | None = None,
    drivers: Iterable[str | int] = (),
    static: Iterable[str] = (),
    targets: Iterable[str | int] | None = None,
    hidden: Iterable[str | int] = (),
    edges: Iterable[tuple[str | int, str | int, int]] | None = None,
    workers: int = 1,
    executor: Any = None,
    cache_dir: StrPath | None = None,
    storage_options: StorageOptions = None,
) -> BenchmarkSuite:
    """Store one suite made of Interfere JSON, or of CSV or Parquet tables.

    Args:
        sources: Files, folders, globs or zip archives, all of one kind. Among tables, a file
            named after a view, such as queries.csv, is that table, and any other holds
            observations. So a folder that `export` wrote needs nothing more.
        name: The suite's name. By default that of the one source, or else "converted".
        version: The suite's version.
        out: The suite's folder or fsspec URL. By default it goes in the cache, where queries find
            it by name.
        overwrite: Whether to replace a suite that is there.
        skip_bad: Whether to leave out bad JSON files, and list them in the manifest.
        interventions: For tables: a frame or path, as in `from_frame`.
        queries: For tables: a frame or path, as in `from_frame`.
        episodes: For tables: a frame or path, as in `from_frame`.
        columns: For tables: your name for each of our columns, as {"episode": "patient_id"}.
        drivers: For tables: the variables whose future a model may know.
        static: For tables: the attribute columns that a model may see.
        targets: For tables: the variables that the default queries ask for.
        hidden: For tables: the variables that no model may see. Their values are not stored.
        edges: For tables: the causal graph, as (source, target, lag), with the lag in steps.
        workers: The number of processes that make and write the shards.
        executor: A `concurrent.futures` executor or a Dask client, instead of `workers`. Its
            workers must reach the sources and `out`.
        cache_dir: The cache. By default $DOTIME_CACHE, or else ~/.cache/dotime.
        storage_options: Settings such as credentials, if `out` is a URL.

    Returns:
        The stored suite.

    Raises:
        NotFoundError: A source does not exist.
        UsageError: The sources are of mixed kinds, an option does not fit them, or the
            destination is taken.
        DataError: A file is faulty. The message names it, and nothing is stored.

    Example:
        >>> len(dotime.convert("Lorenz1.json", out="lorenz"))
        1
    """
    is_several = isinstance(sources, Iterable) and not isinstance(sources, str | bytes)
    given: Any = sources if is_several else [sources]
    paths = sorted({path for source in given for path in _expand(source)})
    if not paths:
        raise UsageError("name at least one file, folder or archive to convert")
    root = cache_root(cache_dir)
    name = name or (default_name(paths[0]) if len(paths) == 1 else "converted")
    in_cache = Folder(root / folder_name(name, version))
    destination = Destination(
        in_cache if out is None else place_of(out, storage_options), root, overwrite
    )
    options = _given(
        interventions=interventions,
        queries=queries,
        episodes=episodes,
        columns=columns,
        targets=targets,
        hidden=hidden,
        drivers=drivers,
        edges=edges,
        static=static,
    )
    parts = import_paths(paths, options, skip_bad=flag("skip_bad", skip_bad))
    parts = replace(parts, workers=workers, executor=executor)
    stored = write_suite(parts, destination, {"name": name, "version": version})
    return suite_over(Source.whole(stored))


def from_frame(
    observations: Any,
    interventions: Any = None,
    queries: Any = None,
    episodes: Any = None,
    *,
    columns: Mapping[str, str] | None = None,
    drivers: Iterable[str | int] = (),
    static: Iterable[str] = (),
    targets: Iterable[str | int] | None = None,
    hidden: Iterable[str | int] = (),
    edges: Iterable[tuple[str | int, str | int, int]] | None = None,
    name: str = "frame",
    version: str = DEFAULT_VERSION,
) -> BenchmarkSuite:
    """Make a suite of your own tables. It lasts while you refer to it, unless you save it.

    Each table is a Polars or pandas frame, a dict of columns, a list of rows, or a path.

    Args:
        observations: Has `episode` and `time`, and either `var` and `value` or a column for each
            variable. One series needs no `episode`. `regime` is "obs" or "int"; without it, the
            treated episodes are "int" and the others "obs". `plan` tells several "int" arms of an
            episode apart, and each becomes an episode. A column that changes between episodes
            but never within one is an attribute.
        interventions: Has `episode`, `var`, and `time`, `step`, or `start` and `end`. It may have
            `value`, `type` and `plan`. An episode with no row here, or whose start is empty or
            after its last time, was never treated.
        queries: Has `episode`, `var`, and `time` or `step`. It may have `plan`. By default, the
            `targets` at a treated episode's last time. Without those, each variable that is not
            treated, hidden, a driver, or a clock such as a counter or an age.
        episodes: Has `episode` and its attributes. Episodes that share a `unit` stay together in
            splits and intervals, as the plans of an episode always do. With no `unit`, episodes
            that share a history get one.
        columns: Your name for each of our columns, as {"episode": "patient_id"}, in all tables.
        drivers: The variables whose future a model may know, such as the weather.
        static: The attribute columns that a model may see, of `episodes` or `observations`.
        targets: The variables that the default queries ask for.
        hidden: The variables that no model may see. Their values are not stored.
        edges: The causal graph, as (source, target, lag), with the lag in steps.
        name: The suite's name.
        version: The suite's version.

    Returns:
        The suite, with episodes, plans and variables in sorted order.

    Raises:
        UsageError: An argument is no table, or names a column or variable that is not there.
        DataError: A table is faulty. The message gives the episode, the row and the cause.

    Example:
        >>> runs = {"id": "Ann", "time": [0, 1, 2], "dose": [0, 5, 5], "level": [1.0, 1.5, 3.0]}
        >>> doses = {"id": ["Ann"], "var": ["dose"], "start": [1]}
        >>> suite = dotime.from_frame(runs, doses, columns={"episode": "id"})
        >>> suite["Ann"].y_true
        array([3.])
    """
    folder_name(name, version)
    from dotime.importers.chunks import read_tables  # which loads Polars, unlike from_arrays

    options = _given(
        interventions=interventions,
        queries=queries,
        episodes=episodes,
        columns=columns,
        targets=targets,
        hidden=hidden,
        drivers=drivers,
        edges=edges,
        static=static,
    )
    parts = read_tables([observations], options)
    stored = write_suite(parts, temporary_destination(), {"name": name, "version": version})
    return suite_over(Source.whole(stored))


def from_arrays(
    x_obs: Any = None,
    x_int: Any = None,
    driven: Any = None,
    queries: Any = None,
    length: Any = None,
    times: Any = None,
    var_names: Sequence[str] | None = None,
    drivers: Iterable[str | int] = (),
    episodes: Any = None,
    static: Iterable[str] = (),
    *,
    shift: Any = None,
    targets: Iterable[str | int] | None = None,
    hidden: Iterable[str | int] = (),
    edges: Any = None,
    name: str = "arrays",
    version: str = DEFAULT_VERSION,
) -> BenchmarkSuite:
    """Make a suite of your own arrays. It lasts while you refer to it, unless you save it.

    Each array may be NumPy's, masked or a Tensor. NaN and masked cells are missing.

    Args:
        x_obs: The runs without an intervention, of shape (episodes, steps, variables).
        x_int: The runs under one, of the same shape. Give either arm, or both. Without `x_obs`,
            a model sees `x_int` before the first driven step.
        driven: True at the cells of `x_int` that the intervention set. `x_int` needs it. An
            episode with no such cell was never treated, and has only the "obs" arm.
        queries: True at the cells to predict, which are asked in order of step, then variable.
            By default, the `targets` at a treated episode's last step. Without those, each
            variable that is not treated, hidden, a driver, or a clock such as a counter or an age.
        length: Each episode's number of steps. What follows them is padding.
        times: The time of each step, of shape (steps,) or (episodes, steps). By default the step.
        var_names: A name for each variable.
        drivers: The variables whose future a model may know, by name or position.
        episodes: A frame or dict of attributes, with a row for each episode, in the arrays' order.
            Give episodes that are not independent, such as one patient's plans, the same `unit`.
            With no `unit`, episodes that share a history get one.
        static: The columns of `episodes` that a model may see.
        shift: What a soft intervention adds at each driven cell, in the shape of `driven`. An
            episode whose shift is all NaN has its driven cells set instead.
        targets: The variables that the default queries ask for.
        hidden: The variables that no model may see. Their values are not stored.
        edges: The causal graph, as a list of (source, target, lag), with the lag in steps. For a
            graph for each episode, give flags of shape (episodes, lags from 0, source, target).
        name: The suite's name.
        version: The suite's version.

    Returns:
        The suite, with the episodes in the arrays' order.

    Raises:
        UsageError: The shapes disagree, or a name is not that of a variable or column.
        DataError: An episode is faulty, as with a query past its length.

    Example:
        >>> runs = np.arange(12.0).reshape(2, 3, 2)
        >>> driven = np.zeros(runs.shape, bool)
        >>> driven[:, 2, 0] = True
        >>> suite = dotime.from_arrays(x_int=runs, driven=driven, var_names=["dose", "level"])
        >>> [episode.y_true.item() for episode in suite]
        [5.0, 11.0]
    """
    folder_name(name, version)
    arguments = {"x_obs": x_obs, "x_int": x_int, "driven": driven, "shift": shift}
    arguments |= {"queries": queries, "length": length, "times": times, "var_names": var_names}
    arguments |= {"targets": targets, "hidden": hidden, "drivers": drivers, "edges": edges}
    rows = read_arrays(arguments | {"episodes": episodes, "static": static})
    parts = Parts.single(rows, {})
    stored = write_suite(parts, temporary_destination(), {"name": name, "version": version})
    return suite_over(Source.whole(stored))


def _given(**arguments: Any) -> dict[str, Any]:
    """The arguments for tables that differ from their defaults, with lists for any iterators."""
    given = {name: value for name, value in arguments.items() if value is not None}
    for name in given.keys() & {"targets", "hidden", "drivers", "static"}:
        given[name] = listed(given[name])
    if "edges" in given:
        edges = given["edges"]
        given["edges"] = list(edges) if isinstance(edges, Iterable) else [edges]
    empty_is_default = ("columns", "hidden", "drivers", "static")
    return {name: value for name, value in given.items() if name not in empty_is_default or value}


def _expand(source: StrPath) -> list[Path]:
    """A path that exists is itself, even if it has brackets or stars in it."""
    path = Path(path_text(source)).expanduser()
    matches = [path] if path.exists() else map(Path, glob.glob(str(path), recursive=True))  # noqa: PTH207
    # A link keeps its own name, since that becomes the episode's.
    found = [
        match.resolve() if match.is_dir() else match.parent.resolve() / match.name
        for match in matches
        if match is path or "__MACOSX" not in match.parts
    ]
    if not found:
        require_local(path)
        raise NotFoundError(
            f"{source}: no such file or folder, and nothing matches it as a pattern"
        )
    suites = list(filter(is_suite_folder, found))
    if suites:
        raise UsageError(f"{suites[0]} is a suite already; open it by its path")
    return found
