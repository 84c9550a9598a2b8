"""This module prints or writes a command's output, and keeps it from overwriting an input."""

import re
from collections.abc import Callable, Iterator, Mapping
from functools import wraps
from itertools import chain
from pathlib import Path
from typing import IO, TYPE_CHECKING, Any, TypeVar

import click

from dotime.files import atomic_file

if TYPE_CHECKING:
    import polars as pl

Command = TypeVar("Command", bound=Callable[..., Any])

FILE_FORMATS = {
    ".csv": "csv",
    ".json": "json",
    ".parquet": "parquet",
    ".md": "markdown",
    ".tex": "latex",
}
PAPER_FORMATS = ("markdown", "latex")
TABLE_ROWS = 100
CELL_WIDTH = 100


def output_options(command: Command) -> Command:
    def check(_: object, __: object, path: Path | None) -> Path | None:
        if path and path.suffix.lower() not in FILE_FORMATS:
            raise click.BadParameter(f"its extension must be one of {', '.join(FILE_FORMATS)}")
        return path

    file = click.Path(dir_okay=False, path_type=Path)
    formats = click.Choice(["table", "csv", "json", *PAPER_FORMATS])
    command = click.option(
        "-o",
        "--output",
        type=file,
        callback=check,
        help=f"Write to this file, in the format of its extension: {', '.join(FILE_FORMATS)}.",
    )(command)
    return click.option("--format", type=formats, default="table", help="The format to print in.")(
        command
    )


def note(text: str) -> None:
    """Print a message to standard error, so that it stays out of the command's result."""
    click.echo(printable_lines(text), err=True)


def printable_lines(text: str) -> str:
    return "\n".join(map(printable, text.split("\n")))


def printable(text: str) -> str:
    """Escape control characters, which a terminal would otherwise act on."""
    return re.sub(r"[\x00-\x1f\x7f-\x9f\ud800-\udfff]", lambda match: ascii(match[0])[1:-1], text)


def emit(frames: "pl.DataFrame | Iterator[pl.DataFrame]", format: str, output: Path | None) -> None:
    """Print or write a frame, which may arrive in several pieces."""
    frames = frames if isinstance(frames, Iterator) else iter([frames])
    if output is None:
        for text in _text(frames, format):
            click.echo(text.encode(), nl=False)  # as bytes, which click leaves alone
        return
    kind = FILE_FORMATS[output.suffix.lower()]
    with atomic_file(output) as draft, draft.open("wb") as file:
        if kind == "parquet":
            _write_parquet(frames, file)
        else:
            file.writelines(text.encode() for text in _text(frames, kind))
    note(f"wrote {output}")


def _write_parquet(frames: "Iterator[pl.DataFrame]", file: IO[bytes]) -> None:
    import pyarrow.parquet as pq

    first = next(frames)
    with pq.ParquetWriter(file, first.to_arrow().schema) as writer:
        for frame in chain([first], frames):
            writer.write_table(frame.to_arrow())


def _text(frames: "Iterator[pl.DataFrame]", format: str) -> Iterator[str]:
    from dotime.cli import cells  # imports Polars, which `--help` does not need

    if format == "table":
        return _table(next(frames))
    if format == "csv":
        return cells.as_csv(frames)
    if format == "json":
        return cells.as_json(frames)
    return cells.for_paper(frames, format)


def _table(frame: "pl.DataFrame") -> Iterator[str]:
    from dotime.cli.cells import python_values

    columns = []
    for column in frame.head(TABLE_ROWS):
        header = _cell(column.name)
        cells = [_cell(value) for value in python_values(column)]
        width = max(len(text) for text in (header, *cells))
        align = str.rjust if column.dtype.is_numeric() else str.ljust
        columns.append([align(text, width) for text in (header, "-" * width, *cells)])
    yield "".join("  ".join(row).rstrip() + "\n" for row in zip(*columns, strict=True))
    if len(frame) > TABLE_ROWS:
        note(f"these are the first {TABLE_ROWS} rows; --format csv or --output gives all")


def _cell(value: object) -> str:
    if value is None:
        return "NULL"
    text = f"{value:.6g}" if isinstance(value, float) else printable(str(value))
    return text if len(text) <= CELL_WIDTH else text[: CELL_WIDTH - 1] + "…"


OUTPUTS = ("output", "save", "checkpoint")


def guarded(command: Callable[..., Any]) -> Callable[..., Any]:
    """Wrap a command so that its output paths are checked before it runs."""

    @wraps(command)
    def run(**arguments: Any) -> Any:
        for name in OUTPUTS:
            path = arguments.get(name)
            if not isinstance(path, Path):
                continue
            if path.parts[:1] == ("~",):  # the shell leaves the ~ in --output=~/x.csv
                arguments[name] = path.expanduser()
        check_outputs(arguments)
        return command(**arguments)

    return run


def check_outputs(arguments: Mapping[str, Any]) -> None:
    """Raise if one of a command's outputs would overwrite one of its inputs.

    The inputs are the suites, any path argument that is not in `OUTPUTS`, and any file named in
    SQL.
    """

    def values(*names: str) -> list[Any]:
        """Return the values given for these options. A repeatable option has a tuple of them."""
        found: list[Any] = []
        for name in names:
            value = arguments.get(name)
            if value:
                found += value if isinstance(value, tuple) else [value]
        return found

    outputs = [(f"--{name}", Path(path)) for name in OUTPUTS for path in values(name) if path]
    if not outputs:
        return
    from dotime.files import require_local
    from dotime.suite.protection import refuse_overwrite
    from dotime.views.syntax import files_named

    for _, path in outputs:
        require_local(path)
    others = [name for name in arguments if name not in OUTPUTS]
    paths = [value for value in values(*others) if isinstance(value, Path)]
    in_sql = files_named("\n".join(values("sql", "where")), values("params"))
    suites = values("suite", "suites")
    refuse_overwrite(outputs, inputs=chain(paths, in_sql), suites=suites)
