"""The shortcuts in `store/same_data.py` give the same results as the plain definitions."""

import numpy as np
import pytest

from dotime.core.ragged import Ragged
from dotime.store import same_data

pytestmark = pytest.mark.parametrize("seed", range(10))


def test_keys_are_found(seed):
    rng = np.random.default_rng(seed)
    keys, others = (rng.integers(0, 4**seed + 1, n).astype("u8") for n in (5 * seed, 100))
    assert same_data._are_in(keys, others).tolist() == [key in others for key in keys]
    assert same_data._first_equal(keys).tolist() == [list(keys).index(key) for key in keys]


def test_only_a_history_with_eight_distinct_values_counts(seed):
    rng = np.random.default_rng(seed)
    sizes = rng.integers(1, 50, 200)
    arm = Ragged(rng.integers(0, 7 + seed**2, sizes.sum()).astype(float), sizes)
    n_rows = rng.integers(0, sizes + 1)
    histories = [arm[row][:n] for row, n in enumerate(n_rows)]
    digests = same_data._series_digests(arm.values, arm.starts + n_rows, n_rows, 1)
    assert (digests > 0).tolist() == [len(set(one[-16:])) >= 8 for one in histories]
    is_varied = same_data._ends_varied(arm, n_rows)
    assert is_varied.tolist() == [len(set(one[-32:])) >= 8 for one in histories]


def test_indices_are_found_in_their_own_rows(seed):
    rng = np.random.default_rng(seed)
    own, wanted = ([rng.integers(0, 5, n) for n in rng.integers(0, k, 20)] for k in (seed + 1, 4))
    found = Ragged.from_lists(own).contains(Ragged.from_lists(wanted))
    assert found.tolist() == [i in row for row, one in zip(own, wanted, strict=True) for i in one]
