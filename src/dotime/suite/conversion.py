"""Provides `convert`, `from_frame` and `from_arrays`, which make suites from users' data."""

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
from dotime.views.selection import Selection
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
    """Convert Interfere JSON files, or CSV or Parquet tables, to a stored suite.

    The arguments from `interventions` to `edges` apply only to tables. `from_frame` describes them
    in full.

    Args:
        sources: Files, folders, glob patterns or zip archives, which must be all Interfere files or
            all tables. A table that is named after a view, such as queries.csv, is read as that
            table, and any other is read as observations. So a folder that `export` wrote needs no
            other argument.
        name: The suite's name. It defaults to the source's name, or to "converted" if there are
            several sources.
        version: The suite's version.
        out: The suite's folder, or an fsspec URL. By default the suite goes into the cache, where
            queries find it by name.
        overwrite: Replace a suite that is already there.
        skip_bad: Skip invalid JSON files instead of failing, and list them in the manifest.
        interventions: The table of interventions, as a frame or a path.
        queries: The table of values to predict, as a frame or a path.
        episodes: The table of episodes and their attributes, as a frame or a path.
        columns: A dict from dotime's column names to yours, such as {"episode": "patient_id"}.
        drivers: The variables whose future values a model may know.
        static: The attribute columns that a model may see.
        targets: The variables to predict if you give no `queries`.
        hidden: The variables that no model may see. Their values are not stored.
        edges: The causal graph, as a list of (source, target, lag), with the lag in steps.
        workers: The number of processes that build and write the suite's files.
        executor: A `concurrent.futures` executor or a Dask client to use instead of `workers`. Its
            workers need access to the sources and to `out`.
        cache_dir: The cache folder. It defaults to $DOTIME_CACHE, or else ~/.cache/dotime.
        storage_options: Options for fsspec, such as credentials, if `out` is a URL.

    Returns:
        The stored suite.

    Raises:
        NotFoundError: A source does not exist.
        UsageError: The sources are of different kinds, an option does not apply to them, or the
            destination is already in use.
        DataError: A file is invalid. The message names it, and nothing is stored.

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
    return suite_over(Selection.whole(stored))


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
    """Make a suite from your own tables.

    Each table may be a Polars or pandas frame, a dict of columns, a list of rows, or a path. The
    suite is temporary: it is deleted once you no longer refer to it, so call `save` to keep it.

    Args:
        observations: The time series. It needs the columns `episode` and `time`, and either `var`
            and `value` or one column for each variable. A single series needs no `episode`. The
            optional column `regime` is "obs" for the run without the intervention, and "int" for
            the run with it. Without that column, treated episodes are "int" and the others "obs".
            The optional column `plan` distinguishes several "int" runs of one episode, and each of
            them becomes an episode. A column that differs between episodes but is constant within
            each becomes an attribute.
        interventions: When each variable was set. It needs `episode`, `var`, and either `time`,
            `step`, or `start` and `end`. It may also have `value`, `type` and `plan`. An episode
            counts as never treated if it has no row here, or if its `start` is empty or after its
            last time.
        queries: The values that models must predict. It needs `episode`, `var`, and `time` or
            `step`, and may have `plan`. By default, each treated episode asks for the `targets` at
            its last time.
        episodes: A table with the column `episode`, and the attributes of each episode. Give the
            same `unit` to episodes that are not independent, such as one patient's. Splits and
            confidence intervals keep a unit together, as they always do the plans of an episode.
            Without `unit`, episodes that share a history are put in the same unit.
        columns: A dict from dotime's column names to yours, such as {"episode": "patient_id"}. It
            applies to all the tables.
        drivers: The variables whose future values a model may know, such as the weather.
        static: The attribute columns that a model may see, in `episodes` or in `observations`.
        targets: The variables to predict if you give no `queries`. By default these are all the
            variables that are not treated, hidden or drivers, and that do not merely track time, as
            a counter or an age does.
        hidden: The variables that no model may see. Their values are not stored.
        edges: The causal graph, as a list of (source, target, lag), with the lag in steps.
        name: The suite's name.
        version: The suite's version.

    Returns:
        The suite, with its episodes, plans and variables in sorted order.

    Raises:
        UsageError: An argument is not a table, or names a column or variable that does not exist.
        DataError: A table is invalid. The message gives the episode, the row and the cause.

    Example:
        >>> runs = {"id": "Ann", "time": [0, 1, 2], "dose": [0, 5, 5], "level": [1.0, 1.5, 3.0]}
        >>> doses = {"id": ["Ann"], "var": ["dose"], "start": [1]}
        >>> suite = dotime.from_frame(runs, doses, columns={"episode": "id"})
        >>> suite["Ann"].y_true
        array([3.])
    """
    folder_name(name, version)
    # This loads Polars, which from_arrays does not need.
    from dotime.importers.chunks import read_tables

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
    return suite_over(Selection.whole(stored))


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
    """Make a suite from your own arrays.

    Each array may be a NumPy array, a masked array or a Tensor. NaN and masked cells are missing
    values. The suite is temporary: it is deleted once you no longer refer to it, so call `save` to
    keep it.

    Args:
        x_obs: The runs without an intervention, in the shape (episodes, steps, variables).
        x_int: The runs with an intervention, in the same shape. Give `x_obs`, `x_int` or both.
            Without `x_obs`, a model's history is the part of `x_int` before the intervention.
        driven: A boolean array that is True at the cells of `x_int` that the intervention set. It
            is required with `x_int`. An episode with no such cell was never treated, and keeps only
            its untreated run.
        queries: A boolean array that is True at the cells to predict. The queries are sorted by
            step and then by variable. By default, each treated episode asks for the `targets` at
            its last step.
        length: Each episode's number of steps. Any later steps are padding.
        times: The time of each step, in the shape (steps,) or (episodes, steps). It defaults to the
            step number.
        var_names: A name for each variable.
        drivers: The variables whose future values a model may know, by name or position.
        episodes: A frame or dict of attributes, with a row for each episode, in the arrays' order.
            Give the same `unit` to episodes that are not independent, such as one patient's.
            Without `unit`, episodes that share a history are put in the same unit.
        static: The columns of `episodes` that a model may see.
        shift: The amount that a soft intervention adds at each driven cell, in the shape of
            `driven`. If an episode's shift is all NaN, its intervention sets the cells instead.
        targets: The variables to predict if you give no `queries`. By default these are all the
            variables that are not treated, hidden or drivers, and that do not merely track time, as
            a counter or an age does.
        hidden: The variables that no model may see. Their values are not stored.
        edges: The causal graph, as a list of (source, target, lag), with the lag in steps. To give
            each episode its own graph, pass a boolean array in the shape (episodes, lags from 0,
            source, target).
        name: The suite's name.
        version: The suite's version.

    Returns:
        The suite, with the episodes in the arrays' order.

    Raises:
        UsageError: The shapes disagree, or a name is not that of a variable or column.
        DataError: An episode is invalid, for example because a query is past its length.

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
    return suite_over(Selection.whole(stored))


def _given(**arguments: Any) -> dict[str, Any]:
    """Return the table arguments that differ from their defaults, with iterators consumed."""
    given = {name: value for name, value in arguments.items() if value is not None}
    for name in given.keys() & {"targets", "hidden", "drivers", "static"}:
        given[name] = listed(given[name])
    if "edges" in given:
        edges = given["edges"]
        given["edges"] = list(edges) if isinstance(edges, Iterable) else [edges]
    empty_is_default = ("columns", "hidden", "drivers", "static")
    return {name: value for name, value in given.items() if name not in empty_is_default or value}


def _expand(source: StrPath) -> list[Path]:
    """Expand a glob pattern. A path that exists is taken literally, even with `[` or `*`."""
    path = Path(path_text(source)).expanduser()
    matches = [path] if path.exists() else map(Path, glob.glob(str(path), recursive=True))  # noqa: PTH207
    # A link to a file is not resolved, since its name becomes the episode's name.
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
