"""Converts the times in a user's tables to floats that can be compared across the tables.

Dates and durations become seconds. Dates in text are parsed for all the tables at once, since one
table may show whether the others put the day or the month first. Polars does the parsing. This
module picks the formats, and raises an error where it would have to guess.
"""

from collections.abc import Sequence
from dataclasses import replace
from datetime import timedelta
from typing import NamedTuple

import numpy as np
import polars as pl
from polars import col

from dotime.errors import DataError
from dotime.tables.table import CLOCK_COLUMNS, DURATION_START, Table

SERIES = ("episode", "var", "regime", "plan")
ROUNDING = 1e-4  # Times that differ by less than this fraction of a step count as equal.
PIECES = (
    r"(?i)^(?:(?:mon|tue|wed|thu|fri|sat|sun)[a-z]*,? )?(?<day>.*?)"
    r"(?:[T,\s]+(?<hour>\d{1,2}:[\d:.,]+(?:\s*[AP]M)?)\s*(?<zone>Z|UTC|GMT|[+-][\d:]+)?)?$"
)
# Each format has a regular expression, since %Y alone would also read a two-digit year.
PLAIN_FORMATS = {
    r"\d{4} \d+ \d+": "%Y %m %d",
    r"\d{4} \d+": "%Y %m",
    r"\d{8}": "%Y%m%d",
    r"\d{4} [a-z]+ \d+": "%Y %B %d",
    r"\d+ ?[a-z]+ ?\d{4}": "%d %B %Y",
    r"\d\d? ?[a-z]+ ?\d\d": "%d %B %y",
    r"[a-z]+ \d+ \d{4}": "%B %d %Y",
    r"[a-z]+ \d{4}": "%B %Y",
}
LONG_YEAR, SHORT_YEAR = r"\d\d? \d\d? \d{4}", r"\d\d? \d\d? \d\d"
ORDERS = {
    "day first": {LONG_YEAR: "%d %m %Y", SHORT_YEAR: "%d %m %y"},
    "month first": {LONG_YEAR: "%m %d %Y", SHORT_YEAR: "%m %d %y"},
    "year first": {r"\d\d \d\d \d\d": "%y %m %d"},
}
DURATION = (
    r"(?i)^(?:(?<days>\d{1,5}) days?,? ?)?(?:(?<hours>\d{1,6}):(?<minutes>[0-5]\d)"
    r"(?::(?<seconds>[0-5]\d(?:[.,]\d+)?))?\s*(?<half>[AP]M)?)?$"
)
HOUR_FORMATS = ("%H:%M:%S%.f", "%H:%M", "%I:%M:%S%.f %p", "%I:%M %p")


class Clock(NamedTuple):
    """A column of times in one table."""

    table: Table
    name: str
    dtype: pl.DataType

    @property
    def has_dates(self) -> bool:
        return self.dtype in (pl.Date, pl.Datetime)

    def example(self, condition: pl.Expr | None = None) -> pl.DataFrame:
        """Return the first row that meets the condition, which by default is having a time."""
        return self.table.first(col(self.name).is_not_null() if condition is None else condition)


class UnclearDate(Exception):
    def __init__(self, text: str, cause: str) -> None:
        self.text, self.cause = text, cause


def on_one_clock(observations: Sequence[Table], others: Sequence[Table]) -> list[Table]:
    """Return the `observations` followed by the `others`, with their times as floats.

    Dates become seconds since 1970, and times of day become seconds since midnight.
    """
    tables = _with_dates([_with_durations(table) for table in (*observations, *others)])
    observed = tables[: len(observations)]
    _check_kinds(_clocks(observed), _clocks(tables))
    _check_units(_clocks(observed), _clocks(tables[len(observations) :]))
    loses_digits = any(map(_loses_digits, _clocks(tables)))
    for clock in _clocks(observed):
        if clock.name == "time" and clock.dtype == pl.Time:
            _check_midnight(clock.table)
        if clock.name == "time" and loses_digits:
            _check_steps(clock.table)
    return [
        replace(table, rows=table.rows.with_columns(map(_seconds, _clocks([table]))))
        for table in tables
    ]


def _clocks(tables: Sequence[Table]) -> list[Clock]:
    return [
        Clock(table, name, dtype)
        for table in tables
        for name, dtype in table.rows.collect_schema().items()
        if name in CLOCK_COLUMNS
    ]


def _distinct_texts(clock: Clock) -> pl.Series:
    distinct = clock.table.rows.select(clock.name).drop_nulls().unique(maintain_order=True)
    return clock.table.collect(distinct).to_series()


def _with_durations(table: Table) -> Table:
    """Parse text such as 08:30, 8:30 PM or 2 days 08:30:00 as times of day or durations."""
    for clock in _clocks([table]):
        if clock.dtype != pl.String:
            continue
        first = clock.example()[clock.name]
        if not first.str.contains(DURATION_START).any():
            continue
        texts = _distinct_texts(clock)
        durations = _parse_durations(texts)
        if durations.has_nulls():
            stray = texts.filter(durations.is_null())[0]
            cause = f"{clock.name} {stray!r} is not a time of day or a duration, as {first[0]} is"
            raise table.fault(cause, clock.example(col(clock.name) == stray))
        if not texts.str.contains("day").any() and (durations < timedelta(days=1)).all():
            durations = durations.to_physical().cast(pl.Time)
        parsed = col(clock.name).replace_strict(texts, durations)
        table = replace(table, rows=table.rows.with_columns(parsed))
    return table


def _parse_durations(texts: pl.Series) -> pl.Series:
    pieces = texts.str.extract_groups(DURATION).struct.unnest()
    days, hours, minutes = (col(name).cast(pl.Int64) for name in ("days", "hours", "minutes"))
    seconds = col("seconds").str.replace(",", ".").cast(pl.Float64)
    half = col("half").str.to_uppercase()
    hours = pl.when(half.is_null()).then(hours).otherwise(hours % 12 + 12 * (half == "PM"))
    duration = pl.duration(
        days=days.fill_null(0),
        hours=hours.fill_null(0),
        minutes=minutes.fill_null(0),
        nanoseconds=(seconds.fill_null(0) * 1e9).round().cast(pl.Int64),
        time_unit="ns",
    )
    is_read = days.is_not_null() | minutes.is_not_null()
    return pieces.select(pl.when(is_read).then(duration)).to_series()


def _with_dates(tables: list[Table]) -> list[Table]:
    clocks = [clock for clock in _clocks(tables) if clock.dtype == pl.String]
    texts = [_distinct_texts(clock) for clock in clocks]
    try:
        dates = _parse_dates(pl.concat([pl.Series(dtype=pl.String), *texts]))
    except UnclearDate as error:
        clock = next(clock for clock, own in zip(clocks, texts, strict=True) if error.text in own)
        cause = f"{clock.name} {error.text!r} {error.cause}; write dates as in 2024-01-31"
        raise clock.table.fault(cause, clock.example(col(clock.name) == error.text)) from None
    _check_zones(tables, dates)

    def parsed(table: Table) -> Table:
        names = [clock.name for clock in clocks if clock.table is table]
        moments = col(names).replace_strict(dates["text"], dates["moment"])
        return replace(table, rows=table.rows.with_columns(moments))

    return list(map(parsed, tables))


def _check_zones(tables: list[Table], dates: pl.DataFrame) -> None:
    # The key says whether the example has a time zone.
    examples: dict[bool, tuple[Clock, pl.DataFrame]] = {}
    for clock in _clocks(tables):
        rows = {}
        if clock.dtype == pl.String:
            for (zoned,), alike in dates.group_by("zoned"):
                rows[zoned] = clock.example(col(clock.name).is_in(alike["text"].implode()))
        elif clock.has_dates:
            rows[getattr(clock.dtype, "time_zone", None) is not None] = clock.example()
        for zoned, row in rows.items():
            if len(row):
                examples.setdefault(zoned, (clock, row))
    if len(examples) == 2:
        contrast = "has no time zone, but {other} has one; give all times a zone, or none"
        raise _mismatch(*examples[False], *examples[True], contrast)


def _check_kinds(observed: list[Clock], clocks: list[Clock]) -> None:
    """Refuse dates in one column when the observed times are not dates.

    In seconds since 1970, a date is far past any count of days or hours. An intervention on that
    date would silently never start.
    """
    dated = [clock for clock in clocks if clock.has_dates]
    for clock in observed:
        if clock.has_dates or not dated:
            continue
        # Numbers this large may well be seconds since 1970.
        is_small = col(clock.name).cast(pl.Float64).abs() < 1e8
        row = clock.example(is_small if clock.dtype.is_numeric() else None)
        for other in dated:
            other_row = other.example()
            if len(row) and len(other_row):
                contrast = "is not a date, but {other} is; give all times as dates, or none"
                raise _mismatch(clock, row, other, other_row, contrast)


def _check_units(observed: list[Clock], others: list[Clock]) -> None:
    """Refuse plain numbers as times when the observed times are durations or times of day.

    A start of 5 could be hours or days. The numbers are accepted as seconds only if one of them
    equals an observed time.
    """
    spans = [clock for clock in observed if clock.dtype in (pl.Time, pl.Duration)]
    numeric = [clock for clock in others if clock.dtype.is_numeric()]
    if not spans or not numeric:
        return
    seen = [
        clock.table.collect(clock.table.rows.select(_seconds(clock).unique())) for clock in spans
    ]
    seconds = pl.concat(times.to_series() for times in seen)
    for clock in numeric:
        number = col(clock.name).cast(pl.Float64)
        is_telling = number.is_finite() & (number != 0)
        row = clock.example(is_telling)
        fitting = clock.example(is_telling & number.is_in(seconds.implode()))
        if len(row) and not len(fitting):
            contrast = "has no unit, but {other} has one; write both as durations or times"
            raise _mismatch(clock, row, spans[0], spans[0].example(), contrast)


def _mismatch(
    clock: Clock, row: pl.DataFrame, other: Clock, other_row: pl.DataFrame, contrast: str
) -> DataError:
    other_time = f"{other.name} {other_row[other.name][0]} ({other.table.place(other_row)})"
    cause = f"{clock.name} {row[clock.name][0]} {contrast.format(other=other_time)}"
    return clock.table.fault(cause, row)


def _check_midnight(table: Table) -> None:
    """Refuse times of day that are in order except for a jump back, as from 23:00 to 00:00."""
    step = _within_series(table, col("time").to_physical().diff())
    half_a_day = 12 * 3600 * 10**9
    is_shuffled = len(table.first(step.is_between(-half_a_day, 0, closed="none"))) > 0
    row = table.first(step <= -half_a_day)
    if len(row) and not is_shuffled:
        cause = f"time {row['time'][0]} seems to be on the next day; add dates to the times"
        raise table.fault(cause, row)


def _within_series(table: Table, value: pl.Expr, order_by: str | None = None) -> pl.Expr:
    series = [name for name in SERIES if name in table.columns]
    return value.over(series or pl.lit(0), order_by=order_by)


def _seconds(clock: Clock) -> pl.Expr:
    time, dtype = col(clock.name), clock.dtype
    if dtype == pl.Time:
        time, dtype = time.cast(pl.Duration("ns")), pl.Duration("ns")
    if not dtype.is_temporal():
        return time if dtype == pl.Float32 else time.cast(pl.Float64)
    # Whole microseconds come first, so that a time gives the same float in every unit.
    seconds = _microseconds(time, dtype) / 1e6
    return seconds + _nanoseconds(time, dtype) / 1e9 if _counts_nanoseconds(dtype) else seconds


def _microseconds(time: pl.Expr, dtype: pl.DataType) -> pl.Expr:
    return time.dt.total_microseconds() if dtype == pl.Duration else time.dt.epoch("us")


def _counts_nanoseconds(dtype: pl.DataType) -> bool:
    return getattr(dtype, "time_unit", None) == "ns"


def _nanoseconds(time: pl.Expr, dtype: pl.DataType) -> pl.Expr:
    """Return the nanoseconds that remain after the whole microseconds."""
    return time.to_physical() - _microseconds(time, dtype) * 1000


def _loses_digits(clock: Clock) -> bool:
    time = col(clock.name)
    if _counts_nanoseconds(clock.dtype):
        return len(clock.example(_nanoseconds(time, clock.dtype) != 0)) > 0
    if clock.dtype in (pl.Int64, pl.UInt64):
        rounded = time.cast(pl.Float64).cast(clock.dtype, strict=False)
        return len(clock.example(rounded.ne_missing(time))) > 0
    return False


def _check_steps(table: Table) -> None:
    """Refuse times that are so close together that converting them to floats would distort them."""
    ticks = col("time").to_physical()
    gap = _within_series(table, ticks.diff(), order_by="time")
    float_error = ticks.cast(pl.Float64).abs() * (np.finfo(np.float64).eps / 2)
    row = table.first((gap > 0) & (gap * ROUNDING < float_error))
    if len(row):
        raise table.fault(
            "its times are too close together for their size: a 64-bit float would lose their "
            "nanoseconds or last digits; count time from the episode's start instead",
            row,
        )


def _parse_dates(texts: pl.Series) -> pl.DataFrame:
    """Parse dates into a frame with a row for each distinct `text`.

    `moment` is the parsed time. `zoned` says whether the text had a time zone, in which case the
    moment is in UTC.
    """
    pieces = (
        texts.drop_nulls()
        .unique(maintain_order=True)
        .to_frame("text")
        .with_columns(pieces=col("text").str.extract_groups(PIECES))
        .unnest("pieces")
        .with_columns(
            mark=col("day").str.extract(r"(\D)"),
            day=col("day").str.replace_all(r"[-/.,\s]+", " ").str.strip_chars(),
        )
    )
    open_order = col("day").str.contains(f"^({LONG_YEAR}|{SHORT_YEAR})$").fill_null(False)
    # Each separator is treated alone: 13.01.2024 says nothing about the order in 01/02/2024, which
    # another program probably wrote.
    dated = pl.concat(
        [
            pieces.remove(open_order).with_columns(date=_date(PLAIN_FORMATS)),
            *map(_in_one_order, pieces.filter(open_order).partition_by("mark")),
        ]
    )
    hour = col("hour").fill_null("00:00").str.replace(",", ".")
    hour = pl.coalesce(hour.str.to_time(spelling, strict=False) for spelling in HOUR_FORMATS)
    zone = col("zone").fill_null("Z").str.replace(r"(?i)^[a-z]+$", "+00")
    iso = pl.concat_str(col("date"), hour.dt.to_string("%H:%M:%S%.f"), zone, separator=" ")
    has_nanoseconds = dated["hour"].str.contains(r"[.,]\d{6}0*[1-9]").any()
    moment = iso.str.to_datetime(
        "%Y-%m-%d %H:%M:%S%.f %#z", time_unit="ns" if has_nanoseconds else "us", strict=False
    )
    parsed = dated.select("text", moment=moment, zoned=col("zone").is_not_null())
    strays = parsed.filter(col("moment").is_null())
    if len(strays):
        raise UnclearDate(strays["text"][0], "is not a date that can be read")
    return parsed


def _date(formats: dict[str, str]) -> pl.Expr:
    day = col("day")
    return pl.coalesce(
        pl.when(day.str.contains(f"(?i)^{shape}$")).then(day).str.to_date(spelling, strict=False)
        for shape, spelling in formats.items()
    )


def _in_one_order(pieces: pl.DataFrame) -> pl.DataFrame:
    """Parse the dates in the only order of day, month and year that fits them all."""
    readings = pieces.select(**{order: _date(formats) for order, formats in ORDERS.items()})
    fitting = [dates for dates in readings if not dates.has_nulls()]
    if not fitting:
        best = min(readings, key=lambda dates: dates.null_count())
        stray = pieces["text"].filter(best.is_null())[0]
        like = f" with the {best.name}, as others are" if best.count() else ""
        raise UnclearDate(stray, f"is not a date{like}")
    for other in fitting[1:]:
        differing = pieces["text"].filter(other != fitting[0])
        if len(differing):
            raise UnclearDate(
                differing[0],
                f"could have the {fitting[0].name} or the {other.name}, and no date in the "
                "tables shows which is meant",
            )
    return pieces.with_columns(date=fitting[0])
