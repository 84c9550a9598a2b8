import json
import tracemalloc
import zipfile

import pytest

import dotime
from dotime.interfere import discovery
from tests.support import interfere_document, write_json

pytestmark = pytest.mark.usefixtures("cache")


@pytest.mark.parametrize("suffix", [".json", ".zip"])
@pytest.mark.parametrize("item", [b"[0]", b"[]", b"{}", b"0.5", b'"ab"', b"[[[[[]]]]]"])
def test_many_tiny_items_are_refused_before_they_are_built(tmp_path, suffix, item):
    content, path = b'{"train_states":[' + (item + b",") * 2_100_000 + b"0]}", tmp_path / "a"
    path.with_suffix(".json").write_bytes(content)
    with zipfile.ZipFile(path.with_suffix(".zip"), "w") as archive:
        archive.writestr("a.json", content)
    convert = dotime.convert
    tracemalloc.start()
    try:
        with pytest.raises(dotime.DataError, match=r"a\.json: about .* over the limit"):
            convert(path.with_suffix(suffix))
        assert tracemalloc.get_traced_memory()[1] < 4 * len(content)
    finally:
        tracemalloc.stop()


def test_huge_metadata_is_refused(tmp_path):
    path = write_json(tmp_path / "a.json", interfere_document(metadata="a" * (5 << 20)))
    with pytest.raises(dotime.DataError, match="besides times and states are over the limit"):
        dotime.convert(path)


def test_an_archive_of_too_many_members_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(discovery, "MAX_ARCHIVE_MEMBERS", 3)
    with zipfile.ZipFile(tmp_path / "a.zip", "w") as archive:
        for number in range(4):
            archive.writestr(f"{number}.json", "")
    with pytest.raises(dotime.DataError, match="limit of 3 members"):
        dotime.convert(tmp_path / "a.zip")


@pytest.mark.parametrize("method", [zipfile.ZIP_BZIP2, zipfile.ZIP_LZMA])
def test_a_compression_that_cannot_be_unpacked_in_bounded_memory_is_refused(tmp_path, method):
    with zipfile.ZipFile(tmp_path / "a.zip", "w", method) as archive:
        archive.writestr("a.json", json.dumps(interfere_document()))
    with pytest.raises(dotime.DataError, match="unpack the archive first"):
        dotime.convert(tmp_path / "a.zip")


@pytest.mark.parametrize("shape", ['"%s"', '["%s"]', '[["%s"]]', '[[["%s"]]]'])
def test_a_long_text_among_the_numbers_is_not_copied_into_the_error(tmp_path, shape):
    text = shape % ("\U0001f600" + "\x7f" * (5 << 20))
    content = json.dumps(interfere_document(train_states="?")).replace('"?"', text).encode()
    (tmp_path / "a.json").write_bytes(content)
    convert = dotime.convert
    tracemalloc.start()
    try:
        with pytest.raises(dotime.DataError, match="train_states"):
            convert(tmp_path / "a.json")
        assert tracemalloc.get_traced_memory()[1] < 12 * len(content)
    finally:
        tracemalloc.stop()
