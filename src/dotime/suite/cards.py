"""Writes the data set card, which describes a shared suite to people and to Hugging Face.

It says only what the manifest states or the data shows, and lists what the author must add.
"""

import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from dotime.core.text import markdown_paragraph, one_line, plain_markdown
from dotime.errors import first_few
from dotime.format.manifest import Manifest, read_manifest
from dotime.published.registry import AUTHORS
from dotime.suite.dataset_info import (
    COLUMNS,
    LICENCES,
    SHARDS,
    WITHOUT_ANSWERS,
    published_original,
    spdx_name_of,
)
from dotime.version import VERSION
from dotime.views.query import run_query
from dotime.views.selection import Selection
from dotime.writing.card_files import CARD, CARD_TAG, CROISSANT

MAX_LISTED = 30

USAGE = f"""\
## Use

Download the files, and run these examples in their folder. The shards are Parquet files with one
row for each episode. This shows the first episode's two runs, and needs only `pip install duckdb`:

```python
import duckdb

duckdb.sql('''
    SELECT cell // n_vars AS step, cell % n_vars AS var,
           x_obs[cell + 1] AS x_obs, x_int[cell + 1] AS x_int
    FROM (FROM '{SHARDS}' LIMIT 1), range(length * n_vars) AS cells(cell)
    ORDER BY cell
''').show()
```

With `pip install datasets`, the one split, `train`, holds every episode:

```python
import datasets

rows = datasets.load_dataset("parquet", data_files="{SHARDS}", split="train")
print(rows[0]["y_true"])
```

In Spark, set `spark.sql.parquet.enableVectorizedReader=false`. The runs are stored with Parquet's
BYTE_STREAM_SPLIT encoding, which the default reader of Spark 4.0 cannot read. Spark 4.3 can.

To train and score models, use dotime {VERSION} or later, which keeps the answers out of a
model's inputs. Install it by running `pip install .` in a clone of its repository. The package
named `dotime` on PyPI is a different one, DoTime's reference loader, and cannot run this:

```python
import dotime

suite = dotime.open_suite(".")
print(suite.query("SELECT count(*) FROM episodes"))
```"""


SUBMITTING = """\
## Predictions

This writes the table to send to the organisers. Put your own model in the place of `"Mean"`:

```python
import dotime

dotime.predict("Mean", ".").write_csv("predictions.csv")
```

Without dotime, read an episode's history from `x_obs`, or from `x_int` if `x_obs` is all NaN. Then
write a row for each query, with the columns `episode`, `query` and `prediction`.
`episode` is `source_episode` in the episode's `metadata_json`, and not its position in these files.
`query` counts the episode's queries from 0. Add a column `suite` that holds {suite}."""


class Contents(NamedTuple):
    """The counts and names that the card reports, taken from the data."""

    n_episodes: int
    n_units: int
    n_queries: int
    n_diverged: int
    n_with_shared_noise: int
    n_with_hidden: int
    n_vars: list[int]  # the least and the most
    length: list[int]
    var_names: list[str]
    structures: list[str]


def contents_of(source: Selection) -> Contents:
    sql = """
        SELECT
            count(*) AS n_episodes,
            count(DISTINCT unit) AS n_units,
            sum(n_queries) AS n_queries,
            count(*) FILTER (diverged) AS n_diverged,
            count(*) FILTER (shared_noise) AS n_with_shared_noise,
            (SELECT count(DISTINCT episode) FROM variables WHERE role = 'hidden') AS n_with_hidden,
            [min(n_vars), max(n_vars)] AS n_vars,
            [min(length), max(length)] AS length,
            array(
                SELECT name FROM variables WHERE name IS NOT NULL
                GROUP BY name ORDER BY min(var), name
            ) AS var_names,
            array(
                SELECT DISTINCT structure FROM episodes WHERE structure IS NOT NULL ORDER BY 1
            ) AS structures
        FROM episodes
    """
    return Contents(**run_query([source], sql, None, None).row(0, named=True))


def write_card(folder: Path, contents: Contents, to_fill: dict[str, str]) -> None:
    """Describe the suite in `folder`. `to_fill` explains the Croissant fields that are missing."""
    manifest = read_manifest(folder)
    card = "\n\n".join([_front_matter(manifest), *_card_blocks(manifest, contents, to_fill)])
    (folder / CARD).write_text(card + "\n", encoding="utf-8")


def _front_matter(manifest: Manifest) -> str:
    def quoted(text: str) -> str:
        return json.dumps(one_line(text), ensure_ascii=False)  # YAML reads JSON's strings

    licence = manifest.document["license"]
    spdx_name = spdx_name_of(licence)
    if spdx_name:
        licence_lines = [f"license: {LICENCES[spdx_name]}"]
    else:
        # The Hub refuses a licence that it does not list, and a name with other characters.
        words = re.findall(r"[a-z0-9.]+", licence.lower())
        licence_lines = ["license: other", f"license_name: {quoted('-'.join(words) or 'other')}"]
    lines = [
        "---",
        f"pretty_name: {quoted(manifest.name)}",
        *licence_lines,
        "tags:",
        CARD_TAG,
        "configs:",
        "- config_name: default",
        "  data_files:",
        "  - split: train",
        f"    path: {quoted(SHARDS)}",
        "---",
    ]
    return "\n".join(lines)


def _card_blocks(manifest: Manifest, contents: Contents, to_fill: dict[str, str]) -> Iterator[str]:
    yield f"# {plain_markdown(manifest.name)}"
    if manifest.answers_in:
        yield WITHOUT_ANSWERS
    description = manifest.dotime.get("description") or ""
    for paragraph in re.split(r"\n\s*\n", description):
        if paragraph.strip():
            yield markdown_paragraph(paragraph)
    original = published_original(manifest)
    if original:
        yield (
            f"These episodes come from {original.name} (https://doi.org/{original.doi}), "
            f"by {AUTHORS}, which is under CC-BY-4.0."
        )
    yield (
        "Each *episode* is a system under an intervention, with its run without one where that is "
        "known. A *query* asks for one variable at one step."
    )
    yield _table(("property", "value"), _properties(manifest, contents))

    yield USAGE
    if manifest.answers_in:
        yield SUBMITTING.format(suite=plain_markdown(manifest.answers_in))
    yield "## Columns"
    yield _table(("column", "holds"), {f"`{name}`": text for name, text in COLUMNS.items()})

    cautions = list(_cautions(manifest, contents))
    if cautions:
        yield "## Caveats"
        yield "\n".join(f"- {caution}" for caution in cautions)

    yield "## For the author to add"
    yield (
        "Above, add a link to the repository that you installed dotime from. Then add these fields "
        f"to `{CROISSANT}`, and put the answers here in place of this table."
    )
    yield _table(("field", "says"), {f"`{field}`": meaning for field, meaning in to_fill.items()})


def _properties(manifest: Manifest, contents: Contents) -> dict[str, str]:
    def span(ends: list[int]) -> str:
        return " to ".join(f"{end:,}" for end in dict.fromkeys(ends))

    doi = None if published_original(manifest) else manifest.dotime.get("doi")
    properties = {
        "version": manifest.version,
        "licence": manifest.document["license"],
        "DOI in its manifest": doi,
        "episodes": f"{contents.n_episodes:,}",
        "units, which a split must keep whole": f"{contents.n_units:,}",
        "queries": f"{contents.n_queries:,}",
        "steps an episode": span(contents.length),
        "variables an episode": span(contents.n_vars),
        "variables": first_few(contents.var_names, MAX_LISTED),
        "structures": first_few(contents.structures, MAX_LISTED),
    }
    return {name: plain_markdown(value) for name, value in properties.items() if value}


def _cautions(manifest: Manifest, contents: Contents) -> Iterator[str]:
    """List the traps that dotime handles, for those who read the shards without it."""
    if contents.n_with_shared_noise:
        yield (
            f"In {contents.n_with_shared_noise:,} episodes the two runs share their history, so "
            "`x_obs` from the onset on can give the answer away."
        )
    if contents.n_units < contents.n_episodes:
        yield (
            "Episodes of one unit are not independent, so a split by episode leaks. The unit is "
            "`dotime.unit` in an episode's metadata, or else `latent_row`."
        )
    if contents.n_diverged:
        yield (
            f"{contents.n_diverged:,} episodes diverged. They have `diverged` in their metadata, "
            "and a run of zeros that is no data."
        )
    if contents.n_with_hidden:
        yield (
            f"{contents.n_with_hidden:,} episodes have hidden variables, listed under "
            "`graph.hidden` in their metadata. Their columns are not for a model to read."
        )
    limits = manifest.dotime.get("inputs") or {}
    if limits.get("history") is not None:
        yield f"A model is to see only the last {limits['history']:,} steps of each history."
    if limits.get("graph") is False:
        yield "A model is to see neither the graph nor the structure's name."
    # A saved copy keeps the original's caveats, whose counts and ids refer to the original.
    prefix = "Of the suite that it was saved from: " if manifest.dotime.get("origin") else ""
    for caveat in manifest.dotime.get("caveats") or ():
        yield markdown_paragraph(prefix + caveat)


def _table(titles: tuple[str, str], rows: dict[str, str]) -> str:
    lines = [titles, ("---", "---"), *rows.items()]
    return "\n".join(f"| {left} | {right} |" for left, right in lines)
