"""This module defines the record of a run, and reads and writes results files.

A results file is Parquet with a row for each query, so that any tool can read it. Its metadata
holds the record and a checksum.
"""

import io
import json
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
from polars import col
from pydantic import TypeAdapter

from dotime.errors import DataError
from dotime.files import atomic_file
from dotime.format.results_table import (
    FORMAT_VERSION,
    METADATA_KEY,
    UNSIGNED,
    checksum,
    open_results,
)
from dotime.interfere.stages import STAGE_ERRORS, STAGES, stage_column
from dotime.scoring.columns import RUN_COLUMNS, joined, with_run_columns
from dotime.scoring.migration import LAST_ROW, migrated_record, migrated_tables
from dotime.scoring.predictions import Levels

# The version of the scale's definition. In version 1 the scale depended on the selection, and had
# no log tail. In version 2 a unit's later histories counted too, and sparse variables had no
# special rule.
SCALE_VERSION = 3
SCORE_AGAIN = "score its predictions again, with dotime.score(results, suite)"

# The columns that results of every format have, besides `episode`.
REQUIRED_OF_QUERIES = {
    **dict.fromkeys(["query", "var", "step"], pl.Int64),
    **dict.fromkeys(["time", "y_true", "y_obs", "effect"], pl.Float64),
    **dict.fromkeys(["prediction", "mean", "hold"], pl.Float64),
    "self_query": pl.Boolean,
}
REQUIRED_OF_EPISODES = {"unit": pl.String, "onset_step": pl.Int64, "error": pl.String}
NO_STAGES = pl.DataFrame(
    schema={"episode": pl.Int64, "stage": pl.String, **dict.fromkeys(STAGE_ERRORS, pl.Float64)}
)


@dataclass(frozen=True)
class Record:
    """The record of a run: what was scored, and how."""

    model: str
    suite: str  # name@version
    fingerprint: str  # of the shards
    selection: str  # a digest of the episodes asked for
    settings: dict[str, Any]  # protocol, observed_future and repaired
    default_metric: str
    seed: int  # of the bootstrap, and of a method's generators
    n_diverged: int  # the number of diverged episodes that were left out
    shared_noise: bool  # true in nearly all episodes, so `dir_acc` is about the effect
    # Whether the direction of the effect is scored only in episodes that are known to share their
    # noise. The published protocol and earlier releases score it in all episodes or in none.
    known_pairs_only: bool = False
    n_without_history: int = 0  # episodes left out
    scale: int | None = SCALE_VERSION  # None if the results have no scale
    history: int | None = None  # the model saw only this many of the latest rows of history
    graph: bool = True  # the model was shown the graph and the structure's name
    variables: tuple[str, ...] = ()  # the names of the scored variables
    sparse_variables: tuple[str, ...] = ()  # the scored variables that are sparse
    queries: str | None = None  # a digest of the queries, if they are not the stored ones
    whole_suite: bool | None = None  # every episode, with its stored queries
    official: bool = False  # the shards are a published release's
    levels: Levels = ()  # of the quantiles
    baseline: str = LAST_ROW  # what the relative metrics divide by
    self_reported: bool = False  # made elsewhere, so what the model saw is unknown
    in_sample: bool = False  # the model may have been trained on these runs
    factual: bool = False  # doses may have reacted to the outcome, so this is only a forecast
    n_unscored_cells: int = 0  # predicted cells of trajectories that no query asks for
    version: str | None = None  # of dotime
    revision: str | None = None  # of the model's weights, if it states one
    seconds: float | None = field(default=None, compare=False)

    @property
    def observed_future(self) -> bool | None:
        """Whether the model was shown the whole observational arm. None if that is unknown."""
        shown: bool | None = self.settings["observed_future"]
        return shown

    @property
    def is_published_protocol(self) -> bool:
        return bool(self.settings["protocol"] == "published")


def stage_table(episodes: pl.DataFrame) -> pl.DataFrame:
    """Return a row for each episode and stage, from columns such as `forecast_rmse`."""
    parts = [NO_STAGES]
    for stage in STAGES:
        errors = {name: stage_column(stage, name) for name in STAGE_ERRORS}
        if set(errors.values()) <= set(episodes.columns):
            parts.append(episodes.select("episode", stage=pl.lit(stage), **errors))
    return pl.concat(parts)


def write_results(
    path: Path, record: Record, queries: pl.DataFrame, episodes: pl.DataFrame
) -> None:
    document = {
        "format": FORMAT_VERSION,
        **asdict(record),
        "query_columns": queries.columns,
        "checksum": UNSIGNED.decode(),
    }
    about_run = record.suite, record.model, record.seed, record.factual
    rows = with_run_columns(joined(queries, episodes), *about_run)
    buffer = io.BytesIO()
    rows.sink_parquet(buffer, metadata={METADATA_KEY: json.dumps(document)})
    content = buffer.getvalue()
    before, _, after = content.rpartition(UNSIGNED)
    with atomic_file(path) as draft:
        draft.write_bytes(before + checksum(content) + after)


def is_results_file(path: Path) -> bool:
    try:
        with pa.OSFile(str(path)) as file:
            return METADATA_KEY.encode() in (pq.read_metadata(file).metadata or {})
    except (pa.ArrowException, OSError, ValueError):
        return False


def read_results(path: Path) -> tuple[Record, pl.DataFrame, pl.DataFrame]:
    """Read a results file of any format, and return its record, queries and episodes."""
    file, document, version = open_results(path)
    try:
        document = migrated_record(document, version, file.schema_arrow.names)
        record = TypeAdapter(Record).validate_python(document)
        if not {"protocol", "observed_future", "repaired"} <= record.settings.keys():
            raise KeyError("settings")
    except (KeyError, ValueError):
        raise DataError(f"{path}: the record of its run is damaged") from None
    try:
        queries, episodes = _read_tables(file, document["query_columns"])
        if version < FORMAT_VERSION:
            about = record.variables, record.is_published_protocol
            queries, episodes = migrated_tables(queries, episodes, *about)
    except (pa.ArrowException, pl.exceptions.PolarsError, OSError, KeyError, ValueError):
        raise DataError(f"{path}: its rows are damaged") from None
    return record, queries, episodes


def _read_tables(file: pq.ParquetFile, of_queries: list[str]) -> tuple[pl.DataFrame, pl.DataFrame]:
    """Read the queries and the episodes. Raise ValueError if they are not valid results."""
    of_others = {*RUN_COLUMNS, *of_queries}
    of_episodes = [name for name in file.schema_arrow.names if name not in of_others]
    for kind in file.schema_arrow.types:
        if kind.num_fields and kind.field(0).name not in ("item", "element"):
            raise ValueError("a list is misnamed")  # Polars panics if a name is not UTF-8
    query_parts, episode_parts = [], []
    for batch in file.iter_batches():
        batch.validate(full=True)
        rows = pl.DataFrame(batch.replace_schema_metadata())
        first_rows = rows.filter(col("query").fill_null(0) == 0)
        query_parts.append(rows.select(of_queries))
        episode_parts.append(first_rows.select("episode", *of_episodes))
    queries = pl.concat(query_parts, rechunk=True)
    episodes = pl.concat(episode_parts, rechunk=True)
    types = {**queries.schema, **episodes.schema}
    expected = {"episode": pl.Int64, **REQUIRED_OF_QUERIES, **REQUIRED_OF_EPISODES}
    if any(types.get(name) != kind for name, kind in expected.items()):
        raise ValueError("a column is missing")
    if len(queries) != file.metadata.num_rows or episodes["unit"].has_nulls():
        raise ValueError("values are missing")
    ids = queries["episode"]
    if (
        ids.has_nulls()
        or not ids.is_sorted()
        or not ids.unique().sort().equals(episodes["episode"])
    ):
        raise ValueError("the queries are not those of the episodes")
    return queries, episodes
