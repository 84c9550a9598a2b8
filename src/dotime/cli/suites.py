"""This module has the commands that manage suites: list, info, download, validate and cache."""

from pathlib import Path
from typing import TYPE_CHECKING

import click

import dotime
from dotime.cli.output import emit, note, output_options, printable, printable_lines
from dotime.errors import DataError, UsageError, first_few, unknown
from dotime.files import human_size

if TYPE_CHECKING:
    from dotime.published.registry import Release
    from dotime.views.selection import Selection


def announce(source: "Selection") -> None:
    """Print the suite's name, its number of episodes and its caveats to standard error."""
    stored = source.stored
    unofficial = " (not the published shards)" if stored.release and not stored.official else ""
    note(f"{stored}: {len(source.episodes):,} episodes{unofficial}")
    for caveat in stored.caveats:
        note(f"  note: {caveat}")


@click.command("list")
@output_options
def list_suites(format: str, output: Path | None) -> None:
    """Show the published suites and those in the cache.

    \b
    Example:
      dotime list --format json
    """
    import polars as pl

    from dotime.store.cache import cache_root
    from dotime.suite.inventory import inventory
    from dotime.suite.on_demand import DEMO, DEMO_EPISODES, DEMO_VERSION

    entries = inventory(cache_root())
    rows = [(one.name, one.version, one.episodes, one.size, one.state) for one in entries]
    rows.append((DEMO, DEMO_VERSION, DEMO_EPISODES, None, "built in"))
    table = pl.DataFrame(rows, ["name", "version", "episodes", "size", "state"], orient="row")
    if format == "table" and not output:
        sizes = ["" if size is None else human_size(size) for size in table["size"]]
        table = table.with_columns(size=pl.Series(sizes))
    emit(table, format, output)


@click.command()
@click.argument("suite")
@output_options
def info(suite: str, format: str, output: Path | None) -> None:
    """Describe a suite: its origin, contents and caveats.

    \b
    Example:
      dotime info demo
    """
    from dotime.store.cache import cache_root
    from dotime.suite.locate import source_of
    from dotime.views.query import run_query

    source = source_of(suite, cache_root())
    summary = """
        SELECT
            suites.* EXCLUDE (suite, caveats, path),
            ? AS description, ? AS dtype, counts.*, path, caveats
        FROM suites, (
            SELECT
                count(DISTINCT unit) AS n_units,
                count(*) FILTER (diverged) AS n_diverged,
                count(*) FILTER (self_query) AS n_self_query,
                bool_and(shared_noise) AS shared_noise,
                [min(n_vars), max(n_vars)] AS n_vars,
                [min(length), max(length)] AS length,
                list_sort(list_distinct(list(structure))) AS structures
            FROM episodes
        ) AS counts
    """
    params = [source.stored.meta.description, source.stored.dtype]
    facts = run_query([source], summary, params, tables=None)
    if format != "table" or output:
        emit(facts, format, output)
        return
    for key, value in facts.row(0, named=True).items():
        if key in ("n_vars", "length"):
            value = " to ".join(map(str, dict.fromkeys(value)))
        elif key == "structures":
            value = ", ".join(value or ())
        lines = value if key == "caveats" else [value]
        for line in lines:
            if line not in (None, ""):
                click.echo(printable(f"{key:<14}{line}"))


@click.command()
@click.argument("suites", nargs=-1, required=True)
@click.option(
    "--source",
    type=click.Choice(["zenodo", "hf"]),
    help="Where to download from. Default: Zenodo, then the Hugging Face mirror.",
)
@click.option(
    "--force",
    is_flag=True,
    help="Download again. The old copy is kept until the new one is verified.",
)
def download(suites: tuple[str, ...], source: str | None, force: bool) -> None:
    """Fetch published suites into the cache, and print their folders.

    Each suite is a name, name@version, or the Zenodo DOI of any suite in the release format.

    \b
    Examples:
      dotime download dot-Continuous-v1
      dotime download dot-Identifiability-v1@1.0.0 --source hf
      dotime download 10.5281/zenodo.20919057
    """
    from dotime.places import is_url
    from dotime.published.registry import find_release, get_release, releases
    from dotime.published.services import release_of_doi
    from dotime.store.cache import cache_root, cached_suites
    from dotime.suite.locate import find_cached, source_of, version_meant
    from dotime.writing.download import fetch

    root = cache_root()

    def look_up(suite: str) -> "Release | Path":
        release = release_of_doi(suite)
        if release:
            return release
        if is_url(suite):
            raise UsageError("download takes a name or a DOI; give a URL to the other commands")
        name, _, version = suite.partition("@")
        version = version_meant(name, version or "latest", cached_suites(root).values())
        came_by_doi = name in releases() and not find_release(name, version)
        cached = find_cached(name, version, root) if came_by_doi and not force else None
        return cached or get_release(name, version)

    # Look up every suite first, so that a typo shows before any download starts.
    found = [look_up(suite) for suite in suites]
    for one in found:
        folder = one if isinstance(one, Path) else fetch(one, root, force=force, source=source)
        announce(source_of(folder, root))
        click.echo(folder)


@click.command()
@click.argument("suite")
@click.option("--views", is_flag=True, help="Also check every row of the suite's views.")
@click.option("--view", metavar="VIEW", help="Check only this view.")
@output_options
def validate(suite: str, views: bool, view: str | None, format: str, output: Path | None) -> None:
    """Check a suite's checksums and stored values, or an export's rows.

    SUITE may also be a folder that `dotime export` wrote or, with --view, a Parquet file.

    \b
    Examples:
      dotime validate demo --views
      dotime validate tidy/effects.parquet --view effects
    """
    import polars as pl

    report = dotime.validate(suite, view=view, views=views)
    if format == "table" and not output:
        click.echo(printable_lines(str(report)))
    else:
        columns = ["table", "rule", "count", "episodes", "file"]
        emit(pl.DataFrame([vars(failure) for failure in report.failures], columns), format, output)
    if not report:
        raise SystemExit(1)


@click.group()
def cache() -> None:
    """Locate, verify, clean or prune the cache.

    \b
    Example:
      dotime cache remove dot-Identifiability-v1@1.0.0
    """


@cache.command("dir")
def directory() -> None:
    """Print the cache's folder: $DOTIME_CACHE, or else ~/.cache/dotime."""
    from dotime.store.cache import cache_root

    click.echo(cache_root())


@cache.command()
def verify() -> None:
    """Check every cached shard against its md5, and delete derived files that are damaged."""
    from dotime.store.cache import cache_root
    from dotime.suite.inventory import delete_damaged_derived, inventory, verify_suite

    entries = [entry for entry in inventory(cache_root()) if entry.folder.exists()]
    damaged = 0
    for entry in entries:
        try:
            verify_suite(entry)
            verdict = "ok, but not the published shards" if entry.state == "unofficial" else "ok"
        except DataError as error:
            damaged += 1
            cure = (
                f". To repair it, run: dotime download {entry} --force"
                if entry.is_published
                else ""
            )
            verdict = f"{error}{cure}"
        click.echo(printable(f"{entry}: {verdict}"))
    for path in delete_damaged_derived(cache_root()):
        click.echo(printable(f"{path}: damaged, and deleted; it is made again when it is needed"))
    note(f"{len(entries)} checked, {damaged} damaged")
    if damaged:
        raise SystemExit(1)


@cache.command()
def clean() -> None:
    """Delete derived files and unfinished downloads, but keep the suites."""
    from dotime.store.cache import cache_root
    from dotime.suite import inventory

    click.echo(f"freed {human_size(inventory.clean(cache_root()))}")


@cache.command()
@click.argument("suite")
@click.option("-y", "--yes", is_flag=True, help="Do not ask for confirmation.")
def remove(suite: str, yes: bool) -> None:
    """Delete a suite, given as name or name@version, after asking."""
    from dotime.places.urls import without_credentials
    from dotime.store.cache import cache_root
    from dotime.suite import inventory

    root = cache_root()
    present = [entry for entry in inventory.inventory(root) if entry.size is not None]
    matches = [entry for entry in present if suite in (entry.name, str(entry))]
    if not matches:
        raise unknown("cached suite", without_credentials(suite), map(str, present))
    if len(matches) > 1:
        raise UsageError(f"several versions are cached; name one of {first_few(matches)}")
    entry = matches[0]
    # "downloaded" means fetched by its DOI.
    is_published = entry.is_published or entry.state == "downloaded"
    if entry.state == "unofficial" or not is_published:
        note(f"{entry} is not published data: it cannot be downloaded again.")
    if not yes:
        question = printable(f"Delete {entry.folder} ({human_size(entry.size or 0)})?")
        click.confirm(question, abort=True, err=True)
    inventory.remove(entry, root)
    note(f"removed {entry}")
