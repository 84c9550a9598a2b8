"""Checking a suite against its contracts, a bounded piece at a time."""

import os
from collections.abc import Callable
from itertools import accumulate
from pathlib import Path

import polars as pl
from polars import col

from dotime.files import StrPath, require_utf8
from dotime.format.contracts import VIEW_CONTRACTS, ReleaseRows, Schema1Rows
from dotime.format.manifest import Manifest, read_manifest
from dotime.format.replacement import read_steadily
from dotime.format.report import Report
from dotime.format.shards import read_batches, verify_shards
from dotime.progress import progress
from dotime.store.admission import admit
from dotime.store.cache import cache_root
from dotime.store.decoding import EpisodeError
from dotime.store.forks import require_polars
from dotime.suite.locate import SuiteLike, find_folder, source_of
from dotime.views.connection import open_connection
from dotime.views.scans import scan_index
from dotime.views.source import VIEWS, Source

VIEW_BATCH_ROWS = 1 << 19
EPISODE_VIEWS = [view for view in VIEWS if view != "suites"]


def validate(suite: SuiteLike, *, cache_dir: StrPath | None = None) -> Report:
    """Check a suite's checksums, and hold every stored value and the index to their contracts.

    Args:
        suite: A suite, a selection of one, its name or its path.
        cache_dir: The cache. By default $DOTIME_CACHE, or else ~/.cache/dotime.

    Returns:
        A Report, which is true if all is well.

    Raises:
        DataError: A file cannot be read at all, or has the wrong checksum.

    Example:
        >>> dotime.validate("demo").failures
        []
    """
    root = cache_root(cache_dir)
    if isinstance(suite, str | os.PathLike):
        folder = find_folder(suite, root)
        require_utf8(folder)
        return read_steadily(folder, lambda: validate_folder(folder, root))
    source = source_of(suite, root)

    def check() -> Report:
        stored = source.stored.current()
        return validate_folder(stored.folder, stored.root, repair=stored.repair, part=source)

    return read_steadily(source.stored.folder, check)


def validate_folder(
    folder: Path, root: Path, *, repair: bool = True, part: Source | None = None
) -> Report:
    """Rule failures are reported. A file that cannot be read at all raises DataError."""
    require_polars("validating")
    manifest = read_manifest(folder)
    # Even if it was admitted before: stamps do not show a disk's own errors.
    starts = [0, *accumulate(verify_shards(folder, manifest))]
    shards = [folder / shard.file for shard in manifest.shards]
    report = Report(f"{manifest.name}@{manifest.version}", shards, starts)
    episodes = part.episodes if part else range(starts[-1])
    with progress(
        "Validating", starts[-1] + len(EPISODE_VIEWS) * len(episodes), "checks"
    ) as advance:
        try:
            source = Source(manifest.name, admit(folder, root, repair=repair), episodes)
        except EpisodeError as error:
            # Admission stops at the first bad row. The contract finds the others of its kind.
            _check_rows(report, manifest, None, advance)
            report.add("release", f"decodes ({error.cause})", pl.Series([error.episode]))
        else:
            _check_rows(report, manifest, source, advance)
            misfits = scan_index(source).select("episode", "misfit").drop_nulls().collect()
            report.add("release", "metadata_fits_the_variables", misfits["episode"])
            _check_views(report, part.current() if part else source, advance)
    return report


def _check_rows(
    report: Report, manifest: Manifest, source: Source | None, advance: Callable[[int], object]
) -> None:
    contract = Schema1Rows if manifest.schema_version == "1" else ReleaseRows
    steps = (
        None
        if source is None
        else scan_index(source).select("episode", "query_step", "absent_arm").collect()
    )
    for path, start in zip(report.shards, report.starts, strict=False):
        for batch in read_batches(path):
            rows = pl.DataFrame(batch).with_columns(episode=pl.int_range(pl.len()) + start)
            start += len(rows)
            if steps is not None:
                nearby = steps.filter(col("episode").is_between(start - len(rows), start))
                rows = rows.join(nearby, on="episode")
                report.add("release", "y_true_is_the_value_in_x_int", _wrong_answers(rows))
            report.check("release", contract, rows)
            advance(len(batch))


def _wrong_answers(rows: pl.DataFrame) -> pl.Series:
    cells = col("query_step") * col("n_vars") + col("query_target")
    arm = pl.when(col("absent_arm") == "int").then("x_obs").otherwise("x_int")
    answers = rows.select("episode", "y_true", stored=arm.list.gather(cells))
    agree = (col("y_true") == col("stored")) | col("y_true").is_close("stored", rel_tol=1e-6)
    return answers.explode("y_true", "stored").filter(~agree)["episode"].unique()


def _check_views(report: Report, source: Source, advance: Callable[[int], object]) -> None:
    with open_connection([source]) as connection:
        connection.execute("SET preserve_insertion_order = false")
        VIEW_CONTRACTS["suites"].validate(pl.DataFrame(connection.sql("FROM suites")))
        for view in EPISODE_VIEWS:
            for batch in connection.sql(f"FROM {view}").to_arrow_reader(VIEW_BATCH_ROWS):
                report.check(view, VIEW_CONTRACTS[view], pl.DataFrame(batch))
            advance(len(source.episodes))
