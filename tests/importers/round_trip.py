import numpy as np

import dotime
from tests.support import assert_same_views


def assert_survives(suite, folder):
    assert dotime.validate(suite).failures == []
    saved = suite.save(folder / "saved")
    assert_same_views(suite, saved, ignore=("suite", "metadata"))
    back = dotime.convert(dotime.export(suite, folder / "tidy"), out=folder / "back")
    assert_same_views(suite, back)
    assert dotime.validate(back).failures == []
    for other in (saved, back):
        np.testing.assert_equal(next(iter(other.batches(99))), next(iter(suite.batches(99))))
