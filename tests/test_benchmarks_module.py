import pytest

import dotime
from dotime.benchmarks import query_time_to_index
from tests.support import row, write_release


@pytest.mark.parametrize(
    ("values", "encoding", "rows"),
    [
        ([1, 9, -2], "step", [1, 4, 0]),
        ([0.2, 0.8], "index/T", [1, 4]),
        ([0.25, 1], "index/(T-1)", [1, 4]),
        ([0.1, 0.5], "time/span", [1, 3]),
        ([0.4, 1, 3.7], None, [2, 4, 3]),
    ],
)
def test_query_times_become_rows(values, encoding, rows):
    assert query_time_to_index(values, 5, encoding, times=[10, 11, 12, 15, 20]) == rows


@pytest.mark.parametrize("encoding", ["step", "index/T", "index/(T-1)", "time/span", "other"])
def test_a_time_between_rows_is_refused(encoding):
    with pytest.raises(ValueError, match=r"between two|unknown encoding"):
        query_time_to_index([0.33], 5, encoding, times=range(5))


def test_a_published_suites_metadata_knows_its_earlier_versions(tmp_path):
    folder = write_release(tmp_path, [row()], name="dot-Identifiability-v1", version="1.2.0")
    meta = dotime.open_suite(folder).meta
    old = meta.for_version("1.1.0")
    assert (old.version, old.zenodo_record_id, old.n_episodes) == ("1.1.0", "22673322", 10_800)
    assert meta.for_version("latest") is meta
    with pytest.raises(ValueError, match="version '7'"):
        meta.for_version("7")
