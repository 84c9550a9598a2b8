"""A folder to upload: the suite, its card and its Croissant file."""

import json
import re
import shutil

import fsspec
import numpy as np
import pytest
import yaml
from markdown_it import MarkdownIt

import dotime
from dotime.core.text import markdown_paragraph, one_line
from dotime.format import writer
from dotime.suite import hub
from tests.simulators import make
from tests.support import (
    assert_same_views,
    md5,
    random_suite,
    row,
    run_python,
    snapshot,
    write_release,
)

MARKDOWN = MarkdownIt("commonmark").enable(["table", "strikethrough"])


def export(suite, out, **options):
    return dotime.export(suite, out, to="hub", **options)


def read_card(folder):
    """Its YAML, and the text of each of its headings, paragraphs and cells as a page shows it."""
    _, front, body = re.split(r"(?m)^---$", (folder / "README.md").read_text("utf-8"), maxsplit=2)
    inlines = [token.children for token in MARKDOWN.parse(body) if token.type == "inline"]
    return yaml.safe_load(front), ["".join(part.content for part in one) for one in inlines]


def read_croissant(folder):
    return json.loads((folder / "croissant.json").read_bytes())


def after(texts, label):
    return texts[texts.index(label) + 1]


@pytest.mark.slow
def test_a_whole_suite_keeps_its_bytes_so_that_results_compare(demo, tmp_path):
    folder = export(demo, tmp_path / "up")
    files = snapshot(folder)
    assert set(files) == {"README.md", "croissant.json", *snapshot(demo.path)}
    assert files["shard-0000.parquet"] == (demo.path / "shard-0000.parquet").read_bytes()
    assert dotime.validate(folder)
    board = dotime.compare([dotime.evaluate("Mean", demo), dotime.evaluate("AR1", folder)])
    assert len(board) == 2


@pytest.mark.slow
def test_a_remote_suite_and_one_that_lost_its_index_are_exported(demo, tmp_path):
    remote = demo[:9].save(f"memory://{tmp_path.name}")
    local = demo[:9].save(tmp_path / "local")
    (local.path / local.source.stored.manifest.index_file).write_text("damaged")
    for suite, has_index in ((remote, True), (local, False)):
        copy = dotime.open_suite(export(suite, tmp_path / "up", overwrite=True))
        assert_same_views(suite, copy)
        assert bool(list(copy.path.glob("dotime-index*"))) == has_index


@pytest.mark.slow
def test_a_selection_with_other_queries_exports_what_it_shows(demo, tmp_path):
    cells = "SELECT episode, 0 AS var, unnest([58, 59]) AS step FROM episodes"
    suite = demo.filter("front_door")[:7].with_queries(cells).with_inputs(history=5, graph=False)
    folder = export(suite, tmp_path / "up")
    copy = dotime.open_suite(folder)
    for ours, theirs in zip(suite.problems(), copy.problems(), strict=True):
        np.testing.assert_array_equal(ours.history, theirs.history)
    assert [e.y_true.tolist() for e in copy] == [e.y_true.tolist() for e in suite]
    _, texts = read_card(folder)
    shown = [after(texts, label) for label in ("episodes", "queries", "structures")]
    assert shown == ["7", "14", "front_door"]
    assert "A model is to see only the last 5 steps of each history." in texts


def test_a_published_suite_is_credited_and_its_doi_is_not_claimed(tmp_path):
    original = write_release(tmp_path / "s", [row()], name="dot-Wide-v1", license="CC-BY-4.0")
    mine = dotime.open_suite(original).save(tmp_path / "mine", name="mine")
    folder = export(mine, tmp_path / "up")
    croissant, (_, texts) = read_croissant(folder), read_card(folder)
    assert croissant.pop("prov:wasDerivedFrom") == {"@id": f"https://doi.org/{mine.meta.doi}"}
    assert mine.meta.doi not in json.dumps(croissant)
    (credit,) = [text for text in texts if mine.meta.doi in text]
    assert "come from dot-Wide-v1" in credit
    assert "Dennis Thumm" in credit


def test_what_only_the_author_knows_is_listed_and_not_invented(tmp_path, caplog):
    folder = export(write_release(tmp_path / "s", [row()], license="MIT"), tmp_path / "up")
    croissant, (_, texts) = read_croissant(folder), read_card(folder)
    stated = {"@context", "@type", "conformsTo", "name", "version", "license"}
    assert set(croissant) == stated | {"distribution", "recordSet"}
    for field in ("description", "creator", "rai:dataBiases", "rai:hasSyntheticData"):
        assert field in texts
        assert field in caplog.text
    assert "export with --url" in caplog.text


@pytest.mark.parametrize(
    ("licence", "on_the_hub", "in_croissant"),
    [
        ("cc by 4.0", {"license": "cc-by-4.0"}, "https://spdx.org/licenses/CC-BY-4.0.html"),
        ("ODbL-1.0", {"license": "odbl"}, "https://spdx.org/licenses/ODbL-1.0.html"),
        ("CC-BY", {"license": "other", "license_name": "cc-by"}, "CC-BY"),
        ("Ask: us!", {"license": "other", "license_name": "ask-us"}, "Ask: us!"),
    ],
)
def test_a_licence_is_given_as_each_host_names_it(tmp_path, licence, on_the_hub, in_croissant):
    folder = export(write_release(tmp_path / "s", [row()], license=licence), tmp_path / "up")
    front, texts = read_card(folder)
    assert {key: value for key, value in front.items() if "license" in key} == on_the_hub
    assert (read_croissant(folder)["license"], after(texts, "licence")) == (in_croissant, licence)


def test_users_text_stays_text(tmp_path):
    name = 'no: "é😀" *a* <b> | [c](d) #'
    paragraphs = ["---", "license: mit", "1. <script>x</script> `a` &amp;", "- _b_ ![c](d) ~~e~~"]
    suite = dotime.open_suite(write_release(tmp_path / "s", [row(structure="a|b\n# c")]))
    description = "\n\n".join(paragraphs)
    labels = {"name": name, "version": "1.10", "license": "yes\n---", "description": description}
    folder = export(suite.save(tmp_path / "mine", **labels), tmp_path / "up")
    front, texts = read_card(folder)
    assert (front["pretty_name"], front["license"]) == (name, "other")
    assert texts[:5] == [name, *paragraphs]
    assert (after(texts, "structures"), after(texts, "licence")) == ("a|b # c", "yes ---")
    assert {key: read_croissant(folder)[key] for key in labels} == labels


def test_any_text_becomes_one_plain_paragraph():
    rng = np.random.default_rng(0)
    for _ in range(1000):
        text = "".join(rng.choice(list("\\`*_[]()<>|&~#!-+=.:;1a \n"), rng.integers(1, 9)))
        shown = one_line(text).strip()
        if shown:
            start, inline, _ = MARKDOWN.parse(markdown_paragraph(text))
            assert start.type == "paragraph_open"
            assert [(part.type, part.content) for part in inline.children] == [("text", shown)]


def test_what_cannot_be_shared_is_refused_and_nothing_is_written(demo, tmp_path):
    for suite, options, said in (
        (random_suite(0)[0], {}, "has no licence"),
        (demo[:0], {}, "no episode"),
        (demo, {"views": ["queries"]}, "takes no views"),
        (demo, {"url": "hf://datasets/lab/mine"}, r"http\(s\) address"),
        (demo, {"url": 7}, r"http\(s\) address"),
        (demo, {"url": "https://lab:secret@example.org/mine"}, "will be published"),
        (demo, {"url": "https://example.org/mine?token=secret"}, "will be published"),
        (demo, {"url": "https://doi.org/10.5281/zenodo.1"}, "is a DOI"),
    ):
        with pytest.raises(dotime.UsageError, match=said):
            export(suite, tmp_path / "up", **options)
    with pytest.raises(dotime.UsageError, match="local folder"):
        export(demo, "memory://up")
    with pytest.raises(dotime.UsageError, match='only an export to "hub"'):
        dotime.export(demo, tmp_path / "up", url="https://example.org/mine")
    assert not list(tmp_path.iterdir())


def test_only_an_earlier_export_is_replaced(demo, tmp_path):
    earlier = export(demo[:3], tmp_path / "earlier")
    with_stray = shutil.copytree(earlier, tmp_path / "stray")
    (with_stray / "shard-mine.parquet").write_text("mine")
    (tmp_path / "notes").mkdir()
    (tmp_path / "notes" / "README.md").write_text("mine")
    saved = demo[:3].save(tmp_path / "saved").path
    before = snapshot(tmp_path)
    for suite, out, overwrite, said in (
        (demo, earlier, False, "--overwrite"),
        (dotime.open_suite(earlier)[:1], earlier, True, "is being exported"),
        (demo, with_stray, True, "shard-mine.parquet"),
        (demo, tmp_path / "notes", True, "not a suite"),
        (demo, saved, True, "not an earlier export"),
    ):
        with pytest.raises(dotime.UsageError, match=said):
            export(suite, out, overwrite=overwrite)
    assert snapshot(tmp_path) == before


@pytest.mark.parametrize("removed", [None, "README.md", "croissant.json"])
def test_no_writer_leaves_a_card_beside_another_suite(demo, tmp_path, benchmark_folder, removed):
    folder = export(demo[:3], tmp_path / "up")
    if removed:
        (folder / removed).unlink()
    before, url = snapshot(folder), f"memory://{tmp_path.name}"
    fsspec.filesystem("memory").pipe({f"{url}/{name}": data for name, data in before.items()})
    for write in (
        lambda: demo.save(folder, overwrite=True),
        lambda: demo.save(url, overwrite=True),
        lambda: dotime.build(make, 1, folder, overwrite=True),
        lambda: dotime.convert(benchmark_folder, out=folder, overwrite=True),
    ):
        with pytest.raises(dotime.UsageError, match="old suite's licence and size"):
            write()
    assert snapshot(folder) == before
    (folder / "croissant.json").unlink(missing_ok=True)
    (folder / "README.md").write_text("My notes on dotime.")
    assert len(demo[:5].save(folder, overwrite=True)) == 5


def card_examples(folder):
    tokens = MARKDOWN.parse((folder / "README.md").read_text("utf-8"))
    return {token.content.split()[1]: token.content for token in tokens if token.type == "fence"}


@pytest.mark.slow
def test_the_cards_examples_run_and_the_first_needs_only_duckdb(demo, tmp_path):
    folder = export(demo[5:8], tmp_path / "up")
    examples = card_examples(folder)
    assert list(examples) == ["duckdb", "datasets", "dotime"]
    shown = run_python(
        f"import sys; sys.modules['dotime'] = None\n{examples['duckdb']}", cwd=folder
    )
    cells = re.findall(r"(?m)^│ +(\d+) │ +(\d+) │ +(\S+) │ +(\S+) │$", shown)
    assert len(cells) > 6
    for step, var, *values in cells:
        expected = [arm[int(step), int(var)] for arm in (demo[5].x_obs, demo[5].x_int)]
        assert list(map(float, values)) == expected
    assert "│ 3 " in run_python(examples["dotime"], cwd=folder)
    assert "spark.sql.parquet.enableVectorizedReader=false" in " ".join(read_card(folder)[1])


@pytest.mark.parametrize(
    ("url", "files"),
    [
        ("https://example.org/a%20b/", "https://example.org/a%20b"),
        ("https://huggingface.co/datasets/a/b", "https://huggingface.co/datasets/a/b/resolve/main"),
        (
            "https://huggingface.co/datasets/a/b/tree/v1",
            "https://huggingface.co/datasets/a/b/resolve/v1",
        ),
        ("https://zenodo.org/uploads/12", "https://zenodo.org/records/12/files"),
        ("https://zenodo.org/records/12/files", "https://zenodo.org/records/12/files"),
    ],
)
def test_with_an_address_croissant_lists_every_file(
    demo, tmp_path, monkeypatch, caplog, url, files
):
    monkeypatch.setattr(writer, "SHARD_EPISODES", 4)
    folder = export(demo[:6], tmp_path / "up", url=url)
    croissant = read_croissant(folder)
    paths = [folder / "manifest.json", *sorted(folder.glob("shard-*"))]
    listed = [(file["contentUrl"], file["md5"]) for file in croissant["distribution"]]
    assert listed == [(f"{files}/{path.name}", md5(path.read_bytes())) for path in paths]
    assert (croissant["url"], len(croissant["recordSet"])) == (url, 2)
    assert "--url" not in caplog.text


@pytest.mark.slow
def test_too_many_files_for_the_hub_get_a_remedy_that_works(tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(hub, "HUB_FOLDER_FILES", 7)
    suite = dotime.build(make, 3, tmp_path / "s", license="MIT")
    export(suite.save(tmp_path / "merged"), tmp_path / "few")
    assert "Hugging Face Hub" not in caplog.text
    export(suite, tmp_path / "many")
    assert "has 7 files, and the Hugging Face Hub takes at most 7" in caplog.text


@pytest.mark.slow
def test_a_replacement_leaves_no_old_shard_and_keeps_other_files(demo, tmp_path, monkeypatch):
    monkeypatch.setattr(writer, "SHARD_EPISODES", 4)
    folder = export(demo[:12], tmp_path / "up")
    assert len(list(folder.glob("shard-*"))) == 3
    (folder / "LICENSE").write_text("mine")
    export(demo[20:23], folder, overwrite=True)
    fresh = export(demo[20:23], tmp_path / "fresh")
    assert snapshot(folder) == snapshot(fresh) | {"LICENSE": b"mine"}


@pytest.mark.parametrize("exists", [False, True])
def test_a_failure_leaves_the_folder_as_it_was(demo, tmp_path, monkeypatch, exists):
    def fail(*_, **__):
        raise OSError("no space left")

    if exists:
        export(demo[:3], tmp_path / "up")
    before = snapshot(tmp_path)
    monkeypatch.setattr(hub, "publish", fail)
    with pytest.raises(OSError, match="no space"):
        export(demo[:5], tmp_path / "up", overwrite=True)
    assert snapshot(tmp_path) == before
    assert (tmp_path / "up").exists() == exists


@pytest.mark.slow
def test_a_killed_replacement_leaves_no_old_card_and_can_be_run_again(demo, tmp_path):
    folder = export(demo[:3], tmp_path / "up")
    code = """
        import os, sys, dotime
        from dotime.suite import hub

        publish = hub.publish
        hub.publish = lambda *given, **options: (publish(*given, **options), os._exit(9))
        dotime.export("demo", sys.argv[1], to="hub", overwrite=True)
    """
    run_python(code, folder, status=9)
    assert len(dotime.open_suite(folder)) == 200
    assert not (folder / "README.md").exists()
    export(demo, folder, overwrite=True)
    assert snapshot(folder) == snapshot(export(demo, tmp_path / "fresh"))


def test_a_shard_damaged_since_it_was_opened_is_not_passed_on(demo, tmp_path, monkeypatch):
    def damaged_copy(source, target):
        target.write_bytes(source.read_bytes().replace(b"PAR1", b"PAR2"))
        return target

    monkeypatch.setattr(hub.shutil, "copyfile", damaged_copy)
    with pytest.raises(dotime.DataError, match=r"shard-0000\.parquet: its md5"):
        export(demo, tmp_path / "up")
    assert not list(tmp_path.iterdir())
