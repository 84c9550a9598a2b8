"""This module formats a frame for a paper, with rounded numbers, intervals and footnotes.

Users may select and filter a leaderboard before they print it, so its structure is inferred from
the names of the columns that remain. Plots read a leaderboard through the same functions.
"""

import math
import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any, Literal

import numpy as np
import polars as pl

from dotime.errors import UsageError, unknown
from dotime.forks import require_polars
from dotime.leaderboard.entries import inputs_shown
from dotime.leaderboard.markup import FOOTNOTE_LETTERS, Cell, Note, TextColumn, latex, markdown
from dotime.leaderboard.ranking import COLUMNS, EFFECT_SCORES, MARK_COLUMNS
from dotime.leaderboard.standings import ties
from dotime.scoring.bootstrap import MIN_UNITS
from dotime.scoring.events import MIN_EVENTS
from dotime.scoring.metrics import RELATIVE_LIMITS, known_metric

MAX_ROWS = 10_000
MAX_DECIMALS = 6
MISSING = "\N{EN DASH}"
# Each column that names a model, and the prefix of the columns that describe that model.
SIDES = {"model": "", "versus": "versus_"}
# These columns are left out of the table if every row has the given value.
USUAL = {"n_failed": 0, "versus_n_failed": 0, "n_seeds": 1, "seed_std": None}
TITLES = {
    "n": "Queries",
    "n_episodes": "Episodes",
    "n_units": "Units",
    "n_failed": "Failed",
    "versus_n_failed": "Other failed",
    "n_seeds": "Seeds",
    "seed_std": "SD over seeds",
    "dir_acc": "Direction accuracy",
    "dir_acc_level": "Level direction",
    "dir_acc_effect": "Effect direction",
    "dir_acc_effect_of_mean": "Effect direction of Mean",
    "dir_acc_se_level": "SE of level direction",
    "dir_acc_se_effect": "SE of effect direction",
    "dir_n_valid_level": "Levels counted",
    "dir_n_valid_effect": "Effects counted",
}
WORDS = {"mae": "MAE", "rmse": "RMSE", "nmse": "NMSE", "r2": "R²", "obs": "observational"}


@dataclass(frozen=True)
class Mark:
    """A caveat that a reader must know before comparing a row with another."""

    phrase: str  # beside the model's name
    sentence: str  # in a footnote
    sign: str = ""  # the footnote symbol; by default the next letter
    is_input: bool = False


def format_table(table: pl.DataFrame, format: Literal["markdown", "latex"] = "markdown") -> str:
    r"""Write a leaderboard, or any other frame, as a table for a paper.

    Numbers are rounded, each interval goes beside its value, and text is escaped. Columns that hold
    a caveat about a model, such as `self_reported`, become footnotes. Counts that are the same in
    every row are moved to a note or left out. A LaTeX table fits an article's text width, and has
    the best scores in bold.

    Args:
        table: What `compare` or `Results.by` returned, or some of its columns.
        format: "markdown", or "latex" for a `tabular` that needs the package booktabs.

    Returns:
        The text that the command line prints for `--format markdown` or `--format latex`.

    Raises:
        UsageError: The format is unknown, or the table has over 10,000 rows.

    Example:
        >>> table = pl.DataFrame({"model": "A|B", "gain": 0.51234, "ci_low": 0.45, "ci_high": 0.6})
        >>> print(dotime.format_table(table), end="")
        | model |                 gain |
        | ----- | -------------------: |
        | A\|B  | 0.512 [0.450, 0.600] |
        <BLANKLINE>
        In brackets: 95% intervals.
    """
    require_polars("formatting a table")
    if format not in ("markdown", "latex"):
        raise unknown("format", format, ["markdown", "latex"])
    if not isinstance(table, pl.DataFrame):
        raise UsageError("format_table takes a Polars frame, such as compare and Results.by give")
    if len(table) > MAX_ROWS:
        raise UsageError(f"a {format} table has at most {MAX_ROWS:,} rows; write a CSV instead")
    columns = _columns(table)
    notes = [Note(sentence) for sentence in interval_notes(table)]
    if any(cell.interval for column in columns.values() for cell in column.cells):
        notes.insert(0, Note("In brackets: 95% intervals."))
    if table.schema.get("model") == pl.String:
        notes += _move_constants_to_notes(table, columns)
        notes += _move_marks_to_notes(table, columns)
        _mark_the_best(table, columns)
    if format == "markdown":
        return markdown(list(columns.values()), notes)
    parts = rows_by(table, keys_of(table))
    starts = [rows[0] for rows in parts[1:]] if len(parts) < len(table) else []
    return latex(list(columns.values()), notes, starts)


def marks_of(row: dict[str, Any], prefix: str = "") -> Iterator[Mark]:
    """Yield the marks of a row's model, or of the other model if `prefix` is "versus_"."""
    flags = {name: row.get(prefix + name) for name in MARK_COLUMNS}
    if flags["self_reported"] is True:
        yield Mark("self-reported", "Self-reported: the predictions were made elsewhere.", "†")
    if flags["in_sample"] is True:
        yield Mark(
            "in sample", "In sample: the model may have been trained on these episodes.", "‡"
        )
    if flags["factual"] is True:
        yield Mark(
            "factual forecast",
            "Factual forecast: the doses may have reacted to the outcome, so this score says "
            "nothing about their effects.",
        )
    shown = inputs_shown(flags["observed_future"], flags["history_limit"], flags["without_graph"])
    for phrase, sentence in shown.items():
        yield Mark(phrase, sentence, is_input=True)
    if flags["same_as"]:
        other = flags["same_as"]
        yield Mark(f"same as {other}", f"Gave the same predictions as {other}.")
    if flags["clipped"] is True:
        low, high = RELATIVE_LIMITS
        yield Mark("clipped", f"A ratio in this score was clipped to [{low}, {high}].")


def keys_of(table: pl.DataFrame) -> list[str]:
    """Return the columns that a leaderboard was broken down by, which come first in it."""
    if "model" not in table:
        return []
    first = min(table.columns.index(name) for name in ("rank", "model") if name in table)
    return [
        name for name in table.columns[:first] if name not in COLUMNS and not _is_our_score(name)
    ]


def values_of(table: pl.DataFrame, name: str) -> pl.Series:
    """Return a column without its name, which Polars could mistake for a pattern."""
    return table.get_column(name).alias("")


def rows_by(table: pl.DataFrame, names: list[str]) -> list[list[int]]:
    """Group the row numbers by their values in the named columns."""
    keys = [values_of(table, name).alias(f"key {number}") for number, name in enumerate(names)]
    if not keys:
        return [list(range(len(table)))]
    numbered = pl.DataFrame(keys).with_row_index("row")
    parts = numbered.group_by([key.name for key in keys], maintain_order=True).agg("row")
    rows: list[list[int]] = parts["row"].to_list()
    return rows


def score_name(table: pl.DataFrame) -> str:
    """Return the metric that a leaderboard ranks by, or "" if its columns do not show it."""
    if "versus" in table:
        return str(table["metric"][0]) if "metric" in table and len(table) else ""
    if "ci_low" in table.columns[1:]:
        before = table.columns[table.columns.index("ci_low") - 1]
        if table.schema[before].is_float():
            return before
    return next(filter(_is_our_score, table.columns), "")


def other_scores(table: pl.DataFrame) -> list[str]:
    """Return the metrics that a leaderboard shows besides the one that it ranks by."""
    ranking = score_name(table)
    return [name for name in _intervals(table) if name != ranking and "difference" not in name]


def sign_of(score: str) -> int:
    """Return 1 if lower is better (as for a custom loss), -1 if higher is, and 0 if neither."""
    metric = known_metric(score)
    if metric:
        return metric.sign
    return -1 if score == "skill" or score.endswith("_skill") else 1


def _is_our_score(name: str) -> bool:
    return (name == "skill" or known_metric(name) is not None) and sign_of(name) != 0


def interval_notes(table: pl.DataFrame) -> list[str]:
    """Return notes on the limits of a table's intervals, and on why some are missing."""
    notes = []
    for name, (low, _) in _intervals(table).items():
        values, lows = values_of(table, name), values_of(table, low)
        score = score_name(table) if name == "difference" else name.removesuffix("_difference")
        is_raw = _is_raw(table, score)
        if is_raw and lows.count():
            notes.append("A raw error's interval is too narrow if a few units dominate the error.")
        elif is_raw and "model" in table:
            notes.append("No intervals for raw errors, because they would be too narrow.")
        elif "n_units" in table and (is_missing := lows.is_null() & values.is_finite()).any():
            has_enough_units = (table["n_units"].filter(is_missing) >= MIN_UNITS).any()
            events = f", or a sparse outcome has under {MIN_EVENTS} events" * has_enough_units
            which = " with an effect" * (score in EFFECT_SCORES)
            notes.append(f"No interval where a suite has under {MIN_UNITS} units{which}{events}.")
    return list(dict.fromkeys(notes))


def suite_notes(table: pl.DataFrame) -> list[str]:
    """Return a note for each effect score that averages the same suites in every row."""
    return [
        f"{score} is the mean over {table[name][0]}."
        for score, name in _constant_suite_columns(table).items()
    ]


def _constant_suite_columns(table: pl.DataFrame) -> dict[str, str]:
    names = {score: f"{score}_suites" for score in EFFECT_SCORES if f"{score}_suites" in table}
    return {
        score: name
        for score, name in names.items()
        if table[name].n_unique() == 1 and table[name].count()
    }


def _is_raw(table: pl.DataFrame, score: str) -> bool:
    names = [score.removesuffix("_skill")]
    if score == "skill" and "metric" in table and len(table):
        names = [part.partition(" ")[0] for part in str(table["metric"][0]).split("; ")]
    return any(kind.is_raw for kind in map(known_metric, names) if kind)


def _columns(table: pl.DataFrame) -> dict[str, TextColumn]:
    intervals = _intervals(table)
    ends = {name for pair in intervals.values() for name in pair}
    row_names = {*keys_of(table), *SIDES} if "model" in table else set(table.columns[:1])
    topics = ["n_seeds", *_suites_of(table)[:1]]
    columns = {}
    for name in table.columns:
        if name in ends:
            continue
        series = values_of(table, name)
        if series.dtype.is_float():
            cells = _numbers(series, *(values_of(table, end) for end in intervals.get(name, ())))
        else:
            cells = [Cell(MISSING if value is None else str(value)) for value in series.to_list()]
        columns[name] = TextColumn(
            name,
            title=_title(name),
            cells=cells,
            is_numeric=series.dtype.is_numeric(),
            names_rows=name in row_names,
            starts_topic=name in topics,
        )
    return columns


def _suites_of(table: pl.DataFrame) -> list[str]:
    """Return the columns of a leaderboard that hold each suite's metric."""
    if "versus" in table or not _is_over_suites(table):
        return []
    ends = [name for pair in _intervals(table).values() for name in pair]
    taken = (*COLUMNS, *EFFECT_SCORES, *keys_of(table), *other_scores(table), *ends)
    return [name for name in table.columns if name not in taken]


def _is_over_suites(table: pl.DataFrame) -> bool:
    return (
        "skill" in table or score_name(table) == "skill" or f"{score_name(table)}_suites" in table
    )


def _title(name: str) -> str:
    """Return a readable title for a column. A user's own name, such as a suite's, is unchanged."""
    if name in TITLES:
        return TITLES[name]
    if name.startswith("obs_") and name[4:] in TITLES:
        return "Observational " + TITLES[name[4:]].lower()
    metric = known_metric(name) or known_metric(re.sub("_(skill|difference)$", "", name))
    if name not in (*COLUMNS, "structure", "horizon", "variant") and not metric:
        return name
    title = " ".join(WORDS.get(word, word) for word in name.split("_"))
    return title[0].upper() + title[1:]


def _move_constants_to_notes(table: pl.DataFrame, columns: dict[str, TextColumn]) -> list[Note]:
    sentences = []
    for name, usual in USUAL.items():
        if name in table and all(value == usual for value in table[name]):
            del columns[name]
    counts = set(table["n_units"]) if table.schema.get("n_units") == pl.Int64 else set()
    is_over_suites = _is_over_suites(table)
    if len(counts) == 1 and None not in counts:
        place = "the smallest suite" if is_over_suites else "each row"
        sentences.append(f"Units in {place}: {counts.pop():,}.")
        del columns["n_units"]
    elif counts and is_over_suites:
        columns["n_units"] = replace(columns["n_units"], title="Units in smallest suite")
    if "metric" in table and table["metric"].n_unique() == 1:
        subject = "Each suite's metric" if "skill" in table else "Metric"
        sentences.append(f"{subject}: {table['metric'][0]}.")
        del columns["metric"]
    sentences += suite_notes(table)
    for name in _constant_suite_columns(table).values():
        del columns[name]
    if other_scores(table) and "difference" in table and "versus" not in table:
        sentences.append(f"The rank and the difference are by {score_name(table)}.")
    if "rank" in table and "n_failed" in table and table["rank"].has_nulls():
        sentences.append(
            "An unranked model failed on over a tenth of a suite's episodes, or has no score."
        )
    return [Note(sentence) for sentence in sentences]


def _move_marks_to_notes(table: pl.DataFrame, columns: dict[str, TextColumn]) -> list[Note]:
    rows = table.rows(named=True)
    marks: dict[tuple[str, int], list[Mark]] = {}  # by the column and row of a model's name
    for side, prefix in SIDES.items():
        if side in columns:
            marks |= {(side, n): list(marks_of(row, prefix)) for n, row in enumerate(rows)}
            for name, dtype in MARK_COLUMNS.items():
                if table.schema.get(prefix + name) == dtype:
                    del columns[prefix + name]
    distinct = dict.fromkeys(mark for own in marks.values() for mark in own)
    shared = [m for m in distinct if m.is_input and all(m in own for own in marks.values())]
    signs: dict[Mark, str] = {}
    for (side, number), own in marks.items():
        cell = columns[side].cells[number]
        shown = [mark for mark in own if mark not in shared and not is_in_name(mark, cell.text)]
        for mark in shown:
            if mark not in signs:
                signs[mark] = mark.sign or _letter(sum(not other.sign for other in signs))
        columns[side].cells[number] = replace(cell, marks=tuple(signs[mark] for mark in shown))
    notes = [Note(f"Every model {mark.sentence[0].lower()}{mark.sentence[1:]}") for mark in shared]
    return notes + [Note(mark.sentence, sign) for mark, sign in signs.items()]


def is_in_name(mark: Mark, model: str) -> bool:
    """Return whether the model's name already states the mark, as in "VARX (no graph)"."""
    return mark.is_input and mark.phrase in model.removesuffix(")").rpartition("(")[2].split(", ")


def _letter(number: int) -> str:
    """Return a footnote's letter: a, b and so on, and then aa, bb when the letters run out."""
    rounds, place = divmod(number, len(FOOTNOTE_LETTERS))
    return FOOTNOTE_LETTERS[place] * (rounds + 1)


def _mark_the_best(table: pl.DataFrame, columns: dict[str, TextColumn]) -> None:
    """Mark the best ranked model for each score and suite, in each part of a breakdown."""
    name = score_name(table)
    if "versus" in table or name not in columns:
        return
    signs = {score: sign_of(score) for score in (name, *other_scores(table)) if sign_of(score)}
    of_suites = 1 if name == "skill" else sign_of(name)
    signs |= {suite: of_suites for suite in _suites_of(table) if suite in columns}
    is_ranked = table["rank"].is_not_null() if "rank" in table else [True] * len(table)
    for rows in rows_by(table, keys_of(table)):
        ranked = [row for row in rows if is_ranked[row]]
        if len({table["model"][row] for row in rows}) < 2:
            continue
        for column, sign in signs.items():
            if not table[column].dtype.is_float():
                continue
            losses = sign * values_of(table, column).gather(ranked).to_numpy()
            best = np.fmin.reduce(losses, initial=np.inf)
            cells = columns[column].cells
            for row in np.compress(ties(losses, best), ranked):
                cells[row] = replace(cells[row], is_best=True)


def _intervals(table: pl.DataFrame) -> dict[str, tuple[str, str]]:
    """Map each value's column to the two columns of its interval.

    `ci_low` and `ci_high` with no prefix belong to the column before `ci_low`.
    """
    floats = {column.name for column in table if column.dtype.is_float()}
    found = {}
    for name, following in zip(table.columns, [*table.columns[1:], None], strict=False):
        prefix = "" if following == "ci_low" else f"{name}_"
        ends = (f"{prefix}ci_low", f"{prefix}ci_high")
        if {name, *ends} <= floats:
            found[name] = ends
    return found


def _numbers(values: pl.Series, *ends: pl.Series) -> list[Cell]:
    decimals = _decimals(values, *ends)

    def text(value: float | None, is_end: bool = False) -> str:
        if value is None or math.isnan(value):
            return MISSING
        is_lost = value != 0 and round(value, decimals) == 0 and not is_end
        shown = f"{value:.2e}" if abs(value) >= 1e6 or is_lost else f"{value + 0:.{decimals}f}"
        return shown.replace("-", "\N{MINUS SIGN}")

    cells = [Cell(text(value)) for value in values]
    for row, (low, high) in enumerate(zip(*ends, strict=True)):
        # Skip an interval of exactly 0, as for the best model's difference from itself.
        is_from_itself = low == high == 0
        if low is not None and not math.isnan(low) and not is_from_itself:
            cells[row] = replace(cells[row], interval=f"[{text(low, True)}, {text(high, True)}]")
    return cells


def _decimals(values: pl.Series, *ends: pl.Series) -> int:
    """Choose enough decimals for 3 digits of a typical value and 2 or 3 of an interval's width."""

    def needed(numbers: pl.Series, digits: int) -> int:
        sizes = numbers.filter(numbers.is_finite() & (numbers != 0)).abs().sort()
        if sizes.is_empty():
            return 0
        median = sizes[(len(sizes) - 1) // 2]
        return digits - 1 - math.floor(math.log10(median))

    decimals = needed(pl.concat([one.cast(pl.Float64) for one in (values, *ends)]), 3)
    if decimals == 2:  # scores on both sides of 1 are common
        decimals = 3
    if ends and (ends[1] > ends[0]).any():
        for_width = needed(ends[1] - ends[0], 2)
        decimals = min(max(decimals, for_width), max(for_width + 1, 3))
    decimals = min(max(decimals, 1), MAX_DECIMALS)
    known = values.drop_nulls().drop_nans().to_numpy()
    while not ends and decimals > 1 and np.array_equal(known.round(decimals - 1), known):
        decimals -= 1  # as for a mean rank of 1.5
    return decimals
