import math

import pandera.errors
import polars as pl
import pytest
from click.testing import CliRunner
from polars import col

import dotime
from dotime.cli import main
from dotime.format.contracts import VIEW_CONTRACTS
from dotime.suite import view_validation
from dotime.views.selection import VIEWS
from tests.support import random_suite, row, write_release


def summary(report):
    return [(one.table, one.rule, one.count, one.episodes) for one in report.failures]


def changed(rows, episode, **values):
    is_changed = col("episode") == episode
    return rows.with_columns(
        pl.when(is_changed).then(pl.lit(value)).otherwise(name).alias(name)
        for name, value in values.items()
    )


@pytest.fixture(scope="module")
def suite():
    return random_suite(0)[0]


def test_the_models_are_public_and_check_values(demo):
    assert {getattr(dotime.schemas, name) for name in dotime.schemas.__all__} == {
        *VIEW_CONTRACTS.values()
    }
    rows = demo[:2].scan("effects").collect()
    assert dotime.schemas.Effects.validate(rows).equals(rows)
    with pytest.raises(pandera.errors.SchemaError, match="effect_is_the_difference"):
        dotime.schemas.Effects.validate(changed(rows, 1, effect=99.0))


@pytest.mark.slow
@pytest.mark.parametrize("view", VIEWS)
def test_a_view_is_valid_as_any_kind_of_frame(suite, view):
    rows = suite.scan(view).collect()
    with dotime.connect(suite) as connection:
        from_duckdb = connection.sql(f"FROM {view}").df()
    indexed = rows.to_pandas().astype({"suite": "category"}).set_index("suite")
    for frame in (suite.scan(view), rows.with_columns(mine=1), indexed, from_duckdb):
        report = dotime.validate(frame, view=view)
        assert (summary(report), report.rows_checked) == ([], {view: len(rows)})
    assert dotime.validate(rows.head(1).to_pandas(), view=view)


@pytest.mark.parametrize("convert", [pl.DataFrame.lazy, pl.DataFrame.to_pandas, pl.DataFrame])
def test_every_value_is_checked_across_batches(demo, monkeypatch, convert):
    monkeypatch.setattr(view_validation, "ROWS_A_READ", 500)
    monkeypatch.setattr(view_validation, "BYTES_A_CHECK", 1)
    rows = demo[:4].scan("observations").sort("episode").collect()
    rows = changed(changed(rows, 1, regime="both"), 3, value=math.inf, var=-1)
    assert sorted(summary(dotime.validate(convert(rows), view="observations"))) == [
        ("observations", "numbers_are_finite", 360, [3]),
        ("observations", "regime isin(['obs', 'int'])", 360, [1]),
        ("observations", "var greater_than_or_equal_to(0)", 360, [3]),
    ]


def test_missing_and_mistyped_columns_are_reported_beside_other_faults(demo):
    rows = changed(demo[:3].scan("queries"), 2, effect=9.0).drop("episode")
    rows = rows.with_columns(col("time").cast(pl.String))
    report = dotime.validate(rows, view="queries")
    assert [(one.rule, one.count) for one in report.failures] == [
        ("episode exists", 3),
        ("time has_type(Float64, not String)", 3),
        ("effect_is_the_difference", 1),
    ]
    assert "the frame: queries rule episode exists fails for 3 rows\n" in repr(report)
    assert not dotime.validate(rows.head(0), view="queries")


@pytest.mark.parametrize("view", VIEWS)
def test_any_column_may_be_missing_or_of_any_type(demo, view):
    rows = demo[:1].scan(view).head(2).collect()
    for name in rows.columns:
        for broken in (rows.drop(name), rows.with_columns(pl.lit(b"?").alias(name))):
            [failure] = dotime.validate(broken, view=view).failures
            assert failure.rule.startswith(f"{name} ")


def test_a_fraction_in_pandas_is_not_taken_for_an_integer(demo):
    rows = demo[:2].scan("episodes").collect().to_pandas().assign(tier=[1.5, None])
    assert summary(dotime.validate(rows, view="episodes")) == [
        ("episodes", "tier has_type(Int64, not Float64)", 2, [])
    ]


def test_wrong_calls_say_what_to_do(demo):
    rows = demo.scan("queries")
    with pytest.raises(dotime.UsageError, match='as in view="observations"'):
        dotime.validate(rows)
    with pytest.raises(dotime.NotFoundError, match="did you mean queries"):
        dotime.validate(rows, view="query")
    with pytest.raises(dotime.UsageError, match="pass view='queries'"):
        dotime.validate(demo, views="queries")
    with pytest.raises(dotime.UsageError, match="cannot be computed"):
        dotime.validate(rows.with_columns(col("suite").cast(pl.Int64)), view="queries")


@pytest.mark.slow
def test_an_export_is_checked_file_by_file(suite, tmp_path):
    folder = dotime.export(suite, tmp_path / "tidy")
    report = dotime.validate(folder)
    assert report.ok
    assert report.rows_checked == {view: len(suite.scan(view).collect()) for view in VIEWS}

    file = folder / "variables.parquet"
    changed(pl.read_parquet(file), 4, role="boss").write_parquet(file)
    for report in (dotime.validate(str(folder)), dotime.validate(file, view="variables")):
        [failure] = report.failures
        assert (failure.table, failure.episodes, failure.file) == ("variables", [4], str(file))
    assert dotime.validate(folder, view="edges").ok
    result = CliRunner().invoke(main, ["validate", str(folder)])
    assert result.exit_code == 1
    assert "variables.parquet: variables rule role isin" in result.stdout

    file.write_bytes(file.read_bytes()[:-20])
    with pytest.raises(dotime.DataError, match=r"variables\.parquet: this cannot be read"):
        dotime.validate(folder)


@pytest.mark.slow
def test_a_suites_own_views_are_checked_a_shard_at_a_time(tmp_path, monkeypatch):
    folder = write_release(tmp_path, [row(0), row(1), row(2)], [row(3)], [row(4), row(5)])
    suite, scan, scanned = dotime.open_suite(folder), view_validation.scan, []
    for part in (suite, suite.take([5, 0, 2]), suite[:0]):
        report = dotime.validate(part, views=True)
        assert report.ok
        for view in VIEWS if len(part) else ():
            assert report.rows_checked[view] == len(part.scan(view).collect())

    def faulty(source, view):
        scanned.append(source.shards)
        return changed(scan(source, view), 4, effect=5.0)

    monkeypatch.setattr(view_validation, "scan", faulty)
    report = dotime.validate(folder, view="effects")
    assert scanned == [[0], [1], [2]]
    assert summary(report) == [("effects", "effect_is_the_difference", 15, [4])]
    assert report.failures[0].file.endswith("shard-0002.parquet")


@pytest.mark.slow
def test_the_command_checks_views_only_when_asked(tmp_path):
    folder = str(write_release(tmp_path, [row(0)]))
    for words, n_rows in [([], 2), (["--view", "observations"], 62)]:
        result = CliRunner().invoke(main, ["validate", folder, *words])
        assert result.stdout == f"mine@1.0.0: valid ({n_rows} rows checked)\n"
    n_rows = sum(dotime.validate(folder, views=True).rows_checked.values())
    assert f"({n_rows} rows" in CliRunner().invoke(main, ["validate", folder, "--views"]).stdout


def test_a_suite_that_does_not_decode_is_reported_without_its_views(tmp_path):
    report = dotime.validate(write_release(tmp_path, [row(metadata_json="{")]), views=True)
    assert "Invalid JSON" in report.failures[0].rule


@pytest.mark.slow
def test_a_views_file_must_be_parquet(demo, tmp_path):
    rows = demo.query("FROM queries")
    rows.write_parquet(tmp_path / "rows.pq")
    rows.write_csv(tmp_path / "rows.csv")
    assert dotime.validate(tmp_path / "rows.pq", view="queries").rows_checked == {"queries": 200}
    with pytest.raises(dotime.UsageError, match=r"rows\.csv is not a Parquet file"):
        dotime.validate(tmp_path / "rows.csv", view="queries")
