"""Every python, sql and console example runs, page by page. Any output shown is checked."""

import importlib.util
import re
import shlex
import shutil

import numpy as np
import pytest
from click.testing import CliRunner
from matplotlib import pyplot

import dotime
from dotime.cli import main
from tests.published.server import Services, register, same_registry
from tests.support import (
    ROOT,
    SHARED,
    interfere_document,
    needs_shared,
    row,
    run_python,
    snapshot,
    write_json,
    write_release,
)

pytestmark = pytest.mark.slow

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md"))]
REAL = SHARED / "released" / "dot-Continuous-v1-1.0.0"
# A text block that directly follows a Python block shows what that code prints.
SHOWN_OUTPUT = re.compile(r"(?m)^```python\n(?:(?!```).*\n)*```\n\n```text\n((?:(?!```).*\n)*)")
ABSENT_PEERS = [
    name for name in ("torch", "interfere", "lightgbm") if not importlib.util.find_spec(name)
]


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.M | re.S)


def write_tumours():
    """The simulator's files, or made-up ones in which each volume grows by 1% of the largest."""
    rng = np.random.default_rng(0)
    for name in ("train.npz", "test_sequences.npz"):
        if SHARED.exists():
            shutil.copyfile(SHARED / "tumour" / name, name)
            continue
        lengths, days = rng.integers(6, 12, 20).repeat(2) * 1.0, np.arange(12)
        in_plan = days >= lengths[:, None] - 5  # a patient's two plans share their history
        ids = {} if name == "train.npz" else {"patient_ids_all_trajectories": np.arange(40.0) // 2}
        np.savez(
            name,
            cancer_volume=11.503465 * days * (days <= lengths[:, None]),
            chemo_application=rng.integers(0, 2, (40, 12)) * 1.0 * in_plan,
            radio_application=rng.integers(0, 2, (40, 12)) * 1.0 * in_plan,
            sequence_lengths=lengths,
            patient_types=np.arange(40.0) // 2 % 3,
            **ids,
        )


@pytest.fixture
def reader(tmp_path, cache, monkeypatch):
    """What a reader has: a folder with the Interfere archive, and Zenodo, here on loopback."""
    monkeypatch.chdir(tmp_path)
    write_tumours()
    if SHARED.exists():
        shutil.copyfile(
            SHARED / "interfere" / "InterfereBenchmark-sample.zip", "InterfereBenchmark.zip"
        )
    else:
        # Interfere's VAR needs two variables that are not driven.
        driven = {"train_exog_idxs": [3], "forecast_exog_idxs": [3]}
        driven["causal_resp_exog_idxs"] = [3, 1]
        for seed, name in enumerate(["Deterministic/Lorenz1", "Deterministic/LotkaVoltera3"]):
            write_json(tmp_path / "in" / f"{name}.json", interfere_document(seed, **driven))
        shutil.make_archive("InterfereBenchmark", "zip", "in")
    rows = [row(seed, structure="back_door") for seed in range(100)]
    suite = (
        REAL if SHARED.exists() else write_release(tmp_path / "s", rows, name="dot-Continuous-v1")
    )
    files = snapshot(suite)
    with Services(register(monkeypatch, "dot-Continuous-v1", files), files).running() as services:
        monkeypatch.setenv("DOTIME_ZENODO_URL", services.urls["zenodo"])
        yield


@pytest.mark.usefixtures("reader")
@pytest.mark.parametrize(
    "page",
    [p for p in PAGES if blocks(p, "(?:python|console)")],
    ids=lambda p: str(p.relative_to(ROOT)),
)
def test_a_pages_examples_run(page):
    """Its Python runs first, as one program, and then its commands."""
    absent = tuple(f"import {name}" for name in ABSENT_PEERS)
    code = [block for block in blocks(page, "python") if not any(line in block for line in absent)]
    printed = run_python(same_registry("dot-Continuous-v1") + "\n".join(code)).splitlines()
    if SHARED.exists() or not re.search(r"dot-Continuous|\.zip|\.npz", "\n".join(code)):
        for output in re.findall(SHOWN_OUTPUT, page.read_text()):
            assert [line for line in output.splitlines() if line not in printed] == []
    for session in blocks(page, "console"):
        for command, shown in re.findall(
            r'^\$ dotime ((?:[^"\n]|"[^"]*")*)\n([^$]*)', session, re.M
        ):
            words = shlex.split(command)
            result = CliRunner().invoke(main, words, catch_exceptions=False)
            assert result.exit_code == 0, result.output
            if shown and (SHARED.exists() or "demo" in words):
                assert sorted(result.stdout.splitlines()) == sorted(shown.splitlines())


@pytest.mark.usefixtures("reader")
def test_the_tumour_page_gives_the_scores_of_holding_the_last_volume():
    code, names = blocks(ROOT / "docs/guides/tumour.md", "python")[0], {}
    assert len(code.splitlines()) < 30
    exec(code, names)
    expected = [0.5346, 0.8033, 1.0049, 1.1563, 1.7552] if SHARED.exists() else [1, 2, 3, 4, 5]
    assert names["scores"]["score"].to_list() == pytest.approx(expected, abs=5e-5)
    assert names["test"].query("SELECT count(DISTINCT unit) FROM episodes").item() == 20
    assert sum(len(batch["id"]) for batch in names["batches"]) == (200 if SHARED.exists() else 40)
    if SHARED.exists():
        runs, shared = names["load"](SHARED / "tumour" / "test_one_step.npz")
        last = (np.arange(runs.shape[1]) == shared["length"][:, None] - 1)[..., None]
        one_step = dotime.from_arrays(x_int=runs, driven=last & [False, True, True], **shared)
        rmse = dotime.evaluate("AR1", one_step).pooled["rmse"]
        assert 100 * rmse / 1150.3465 == pytest.approx(2.5522, abs=5e-5)


@pytest.mark.parametrize(("page", "sql"), [(p, sql) for p in PAGES for sql in blocks(p, "sql")])
def test_each_query_has_an_answer_or_says_why_interfere_has_none(page, sql, benchmark_folder):
    assert len(dotime.query(sql, suites="demo"))
    before = page.read_text().partition(f"\n\n```sql\n{sql}")[0]
    is_excused = "Interfere gives no rows" in " ".join(before.rpartition("\n\n")[2].split())
    assert dotime.query(sql, suites=benchmark_folder).is_empty() == is_excused


@needs_shared
@pytest.mark.usefixtures("reader")
@pytest.mark.parametrize("page", ["README.md", "docs/tutorial.md"])
def test_a_page_shows_the_leaderboard_that_its_code_makes(page):
    exec("\n".join(blocks(ROOT / page, "python")), names := {})
    pyplot.close("all")
    assert names["table"].strip() in (ROOT / page).read_text()
