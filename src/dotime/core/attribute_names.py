"""Name the columns for users' attributes so that they do not clash with a table's own."""

from collections import Counter
from collections.abc import Iterable, Sequence

from dotime.core.text import one_line


def column_names(keys: Sequence[str], taken: Iterable[str]) -> dict[str, str]:
    """Choose a column name for each key. No two differ only in case, since SQL ignores case.

    A key that is taken gets the prefix `attribute_`. Keys such as `K` and `k` become `K_1` and
    `k_2`. Both are renamed, because a query of `k` would otherwise read `K` without an error.
    """
    ours = {"", *(name.lower() for name in taken)}
    counts = Counter(one_line(key).lower() for key in keys)
    used, numbers = ours | counts.keys(), Counter[str]()
    names = {}
    for key in sorted(keys):
        name = one_line(key)
        folded = name.lower()
        if counts[folded] > 1:
            numbers[folded] += 1
            name = f"{name}_{numbers[folded]}"
        if counts[folded] > 1 or folded in ours:
            while name.lower() in used:
                name = f"attribute_{name}"
            used.add(name.lower())
        names[key] = name
    return {key: names[key] for key in keys}
