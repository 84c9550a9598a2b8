"""The check that every command passes before it starts: it may not write over what it needs."""

from collections.abc import Callable, Mapping
from functools import wraps
from itertools import chain
from pathlib import Path
from typing import Any

OUTPUTS = ("output", "save", "checkpoint")


def guarded(command: Callable[..., Any]) -> Callable[..., Any]:
    @wraps(command)
    def run(**arguments: Any) -> Any:
        for name in OUTPUTS:  # the shell leaves the ~ in --output=~/x.csv
            if isinstance(arguments.get(name), Path) and arguments[name].parts[:1] == ("~",):
                arguments[name] = arguments[name].expanduser()
        check_outputs(arguments)
        return command(**arguments)

    return run


def check_outputs(arguments: Mapping[str, Any]) -> None:
    """Any path that is not one of `OUTPUTS` is an input, as is a file named in SQL."""

    def values(*names: str) -> list[Any]:
        given = filter(None, map(arguments.get, names))
        return [one for value in given for one in (value if isinstance(value, tuple) else [value])]

    outputs = [(f"--{name}", Path(path)) for name in OUTPUTS for path in values(name) if path]
    if not outputs:
        return
    from dotime.suite.protection import refuse_overwrite
    from dotime.views.named_files import files_named

    paths = [path for path in values(*arguments.keys() - set(OUTPUTS)) if isinstance(path, Path)]
    in_sql = files_named("\n".join(values("sql", "where")), values("params"))
    refuse_overwrite(outputs, chain(paths, in_sql), values("suite", "suites"))
