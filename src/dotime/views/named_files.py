"""The files that a piece of SQL names."""

import glob
import os
import re
from collections.abc import Iterable, Iterator

# A comment, a string, a quoted name, or a bare name with dots, as in FROM runs.csv.
_TOKEN = re.compile(
    r"""--[^\n]*|/\*.*?\*/|'((?:[^']|'')*)'|"((?:[^"]|"")*)"|\$\$(.*?)\$\$|\b(\w+(?:\.\w+)+)""",
    re.DOTALL,
)


def files_named(sql: str, params: Iterable[object] = ()) -> Iterator[str]:
    """Every file that a string, a name or a parameter could stand for, patterns included."""
    texts = [
        single.replace("''", "'") or double.replace('""', '"') or dollars or bare
        for single, double, dollars, bare in _TOKEN.findall(sql)
    ]
    for value in params:
        texts += map(str, value if isinstance(value, list) else [value])
    for text in dict.fromkeys(texts):
        path = os.path.expanduser(text.removeprefix("file://"))  # noqa: PTH111
        if re.search(r"[./\\]", path) and "\0" not in path:  # a lone '*' is more likely text
            yield path
            yield from glob.iglob(path, recursive=True)  # noqa: PTH207
