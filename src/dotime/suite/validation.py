"""Provides `validate`, which checks a suite against its contracts in pieces of bounded size.

An index that was computed on this machine is trusted, since it has a checksum. Any other index is
computed again, in the same pass over the shards as the checks.
"""

import os
from collections.abc import Callable
from contextlib import closing
from functools import partial
from itertools import accumulate
from pathlib import Path
from typing import Any

import numpy as np
import polars as pl
import pyarrow as pa

from dotime.core.ragged import Array
from dotime.errors import UsageError
from dotime.files import StrPath
from dotime.forks import require_polars
from dotime.format.contracts import IndexRows, ReleaseRows, Schema1Rows
from dotime.format.manifest import Manifest
from dotime.format.report import Report
from dotime.format.shards import ARMS, read_batches
from dotime.format.view_columns import view_named
from dotime.places import Place, StorageOptions, is_url, place_of
from dotime.progress import progress
from dotime.store.admission import (
    carried_index,
    first_open,
    manifest_at,
    record_admission,
)
from dotime.store.cache import cache_root
from dotime.store.decoding import EpisodeError, wrong_answers
from dotime.store.derived import delete_derived, distrust_earlier_checks
from dotime.store.index import IndexFile
from dotime.store.indexing import Decoded, read_summary, reading_threads, write_index
from dotime.store.shard_files import ShardFiles, shard_files
from dotime.suite.locate import SuiteLike, find_cached, find_folder, source_of
from dotime.suite.view_validation import check_views, validate_files, validate_frame, view_files
from dotime.views.selection import VIEWS, Selection
from dotime.workers import look_ahead

# Each call to pandera costs as much as checking 50 MB. So it gets many rows at once, with the large
# cells emptied. The rules that need those cells are checked separately, a batch at a time.
INDEX_ROWS_A_CALL = 25_000
_WITHOUT_CONTENT = [
    pl.col("obs_times", "obs_mask").list.head(0),
    # Restore the stored type, since decoding may have narrowed it.
    pl.col(ARMS).list.head(0).cast(pl.List(pl.Float64)),
    pl.when(pl.col("metadata_json").is_not_null()).then(pl.lit("")).alias("metadata_json"),
]


def validate(
    suite: Any,
    *,
    view: str | None = None,
    views: bool = False,
    cache_dir: StrPath | None = None,
    storage_options: StorageOptions = None,
) -> Report:
    """Check that a suite, an export or a frame has the right columns, types and values.

    For a suite, this verifies the checksums, every stored value and the index of episodes. For a
    frame or an export, it checks every row against the view's pandera model in `dotime.schemas`.

    Args:
        suite: What to check. This may be a suite or a selection, a suite's name, path or URL, or a
            folder that `export` wrote. With `view`, it may also be a Polars or pandas frame, a
            LazyFrame or a Parquet file.
        view: The view whose rows the frame or file holds. For a suite or an export, this is the
            only view that is checked.
        views: For a suite, also compute all its views and check every row of them.
        cache_dir: The cache folder. It defaults to $DOTIME_CACHE, or else ~/.cache/dotime.
        storage_options: Options for fsspec, such as credentials, for a suite at a URL.

    Returns:
        A Report that lists the failures. It is truthy if there are none.

    Raises:
        DataError: A file cannot be read at all, or has the wrong checksum.
        UsageError: A frame was given without `view`.

    Example:
        >>> dotime.validate("demo").failures
        []
        >>> rows = dotime.query("FROM queries", suites="demo").with_columns(step=pl.lit(-1, int))
        >>> [failure.rule for failure in dotime.validate(rows, view="queries").failures]
        ['step greater_than_or_equal_to(0)']
    """
    require_polars("validating")
    if not isinstance(views, bool | np.bool_):
        raise UsageError(f"views must be True or False; to check one view, pass view={views!r}")
    if view is not None:
        view_named(view)
    root = cache_root(cache_dir)
    is_reference = isinstance(suite, str | os.PathLike)
    if not is_reference and not isinstance(getattr(suite, "source", None), Selection):
        if view is None:
            raise UsageError(
                f"expected a suite, its name or its path, not {type(suite).__name__}. For a frame, "
                'say which view its rows belong to, as in view="observations"'
            )
        return validate_frame(suite, view)

    path = _local_path(suite, root) if is_reference else None
    files = view_files(path, view) if path else {}
    if path and files:
        return validate_files(path, files)
    report = _validate_suite(suite, root, storage_options)
    # The views of a suite whose stored rows are faulty would be wrong, or impossible to compute.
    if (view or views) and report.ok:
        check_views(report, source_of(suite, root, storage_options), [view] if view else VIEWS)
    return report


def _local_path(reference: StrPath, root: Path) -> Path | None:
    """Return the local path that is meant, or None for a URL or a cached suite's name."""
    if isinstance(reference, str):
        name, _, version = reference.partition("@")
        if is_url(reference) or find_cached(name, version or "latest", root):
            return None
    return place_of(reference).path


def _validate_suite(suite: SuiteLike, root: Path, options: StorageOptions) -> Report:
    distrust_earlier_checks()
    part = None if isinstance(suite, str | os.PathLike) else source_of(suite, root)
    place = part.stored.folder if part else find_folder(suite, root, options)  # type: ignore[arg-type]

    def check() -> Report:
        if part is None:
            return _validate(place, root, manifest_at(place, root), repair=True, part=None)
        stored = part.stored.current()
        return _validate(place, stored.root, stored.manifest, repair=stored.repair, part=part)

    return place.read_consistently(check)


def _validate(
    place: Place, root: Path, manifest: Manifest, *, repair: bool, part: Selection | None
) -> Report:
    """Return a report of the broken rules. Raise DataError if a file cannot be read at all."""
    files, stamps = shard_files(place, manifest, root), place.stamps(manifest)
    checks = _Checks(files, part)
    try:
        found = first_open(files, repair=repair, make_index=checks.write_index, use_carried=False)
    except EpisodeError as error:
        # Decoding stops at the first bad row. The contract finds the others.
        checks = _Checks(files, part)
        checks.each_shard(checks.read_undecoded)
        checks.report.add("release", f"decodes ({error.cause})", np.array([error.episode]))
        return checks.report
    index = IndexFile(found.index_path)
    if not checks.has_read_shards:
        checks.each_shard(partial(checks.read_beside, index))
    carried = carried_index(files, found.md5s, repair=repair)
    if carried and not checks.compare(carried[1], found.index_path):
        delete_derived(carried[1])
        carried = None
    if carried is None:
        record_admission(files, repair, stamps, found)
    asked = IndexFile(part.current().index) if part and part.override else index
    checks.check_index(asked)
    return checks.report


class _Checks:
    """Checks shards, possibly in several threads, and collects the failures in one report."""

    def __init__(self, files: ShardFiles, part: Selection | None) -> None:
        manifest, self._files = files.manifest, files
        self._contract = Schema1Rows if manifest.schema_version == "1" else ReleaseRows
        self._starts = [0, *accumulate(files.layout()[0])]
        self._is_selected = np.full(self._starts[-1], part is None)
        if part:
            self._is_selected[np.asarray(part.episodes, np.int64)] = True
        self._shards = [shard for shard in range(len(files)) if self._selected(shard).any()]
        names = [files.name(shard) for shard in range(len(files))]
        self.report = Report(f"{manifest.name}@{manifest.version}", names, self._starts)
        self.report.rows_checked["release"] = 0
        self.has_read_shards = False

    def each_shard(self, check: Callable[[int], object]) -> None:
        shards, threads = self._shards, reading_threads()
        with (
            progress("Validating", len(shards), "shards") as advance,
            closing(look_ahead(check, shards, threads=threads, ahead=threads)) as done,
        ):
            for _ in done:
                advance(1)

    def write_index(self, *arguments: Any, **options: Any) -> None:
        write_index(*arguments, **options, watch=self._checked)
        self.has_read_shards = True

    def read_beside(self, index: IndexFile, shard: int) -> None:
        """Check a shard whose rows were decoded before."""
        decoded = index.read(shard, ["query_step", "absent_arm"]).combine_chunks().to_batches()[0]
        self._read(shard, lambda first, count: decoded.slice(first, count))

    def read_undecoded(self, shard: int) -> None:
        self._read(shard, lambda *_: None)

    def check_index(self, index: IndexFile) -> None:
        waiting = []
        for shard in self._shards:
            rows = pl.DataFrame(index.read(shard))
            rows = rows.filter(self._is_selected[rows["episode"].to_numpy()])
            misfits = rows.filter(pl.col("misfit").is_not_null())["episode"]
            self.report.add("release", "metadata_fits_the_variables", misfits.to_numpy())
            # The metadata was parsed already, and can be large.
            waiting.append(rows.with_columns(suite=pl.lit(""), metadata=pl.lit("")))
            if shard == self._shards[-1] or sum(map(len, waiting)) >= INDEX_ROWS_A_CALL:
                self.report.check("index", IndexRows, pl.concat(waiting))
                waiting = []

    def compare(self, carried: Path, fresh: Path) -> bool:
        """Tell whether the index that ships with the suite equals the one computed afresh."""
        indexes, agrees = (IndexFile(carried), IndexFile(fresh)), True
        is_alike = read_summary(carried) == read_summary(fresh)
        is_alike &= indexes[0].shard_sizes() == indexes[1].shard_sizes()
        for shard in indexes[1].shard_sizes():
            differs = np.ones(len(self._selected(shard)), bool)
            if is_alike:
                differs = _differing_rows(*(index.read(shard) for index in indexes))
            rule = f"is_what_the_shards_give (delete {self._files.manifest.index_file})"
            self.report.add("carried index", rule, self._starts[shard] + np.flatnonzero(differs))
            agrees &= not differs.any()
        return agrees

    def _selected(self, shard: int) -> Array:
        return self._is_selected[self._starts[shard] : self._starts[shard + 1]]

    def _read(self, shard: int, decoded_rows: Callable[[int, int], pa.RecordBatch | None]) -> None:
        def pairs(path: Path) -> Decoded:
            first = 0
            for batch in read_batches(path):
                yield batch, decoded_rows(first, len(batch))
                first += len(batch)

        with self._files.opened(shard) as path:
            for _ in self._checked(shard, pairs(path)):
                pass

    def _checked(self, shard: int, batches: Decoded) -> Decoded:
        """Pass the batches on, and check their selected rows."""
        first, outlines = self._starts[shard], []
        for batch, decoded in batches:
            episodes = np.arange(first, first + len(batch))
            is_selected = self._is_selected[episodes]
            if decoded is not None:
                is_wrong = wrong_answers(batch, decoded) & is_selected
                self.report.add("release", "y_true_is_the_value_in_x_int", episodes[is_wrong])
            rows = pl.DataFrame(batch).with_columns(episode=episodes)
            rows = rows if is_selected.all() else rows.filter(is_selected)
            self.report.check_rules("release", self._contract, rows)
            outlines.append(rows.with_columns(_WITHOUT_CONTENT))
            first += len(batch)
            yield batch, decoded
        if outlines:
            self.report.check_columns("release", self._contract, pl.concat(outlines))


def _differing_rows(left: pa.Table, right: pa.Table) -> Array:
    pairs = zip(pl.DataFrame(left), pl.DataFrame(right), strict=True)
    differs: Array = np.any([one.ne_missing(other).to_numpy() for one, other in pairs], axis=0)
    return differs
