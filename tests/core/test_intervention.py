import json
import pickle

import numpy as np
import pytest

from dotime import DataError, InterventionSpec
from dotime.core.intervention import spelled_out


def profile(name, **params):
    values = {"kind": "profile", "name": name, "params": params}
    stored = {"targets": [0], "times": [2, 3, 4, 5], "intervention_type": "time_varying"}
    return InterventionSpec.from_dict(json.loads(json.dumps(stored | {"values": values})))


@pytest.mark.parametrize(
    ("spec", "expected"),
    [
        (profile("StepIntervention", step_time=4), [-2, -2, 2, 2]),
        (profile("RampIntervention", start_time=2, intervention_length=4), [-2, -1, 0, 1]),
        (profile("SineIntervention", start_time=2, freq=np.pi / 2), [0, 2, 0, -2]),
        (profile("TrajectoryIntervention", trajectory_dict={2: 5, 3: 6, 4: 7, 5: 8}), [5, 6, 7, 8]),
        (InterventionSpec([0, 1], [2, 3, 4, 5], "soft", 1.5), [1.5] * 4),
        (InterventionSpec([0], [2], "hard", 1.5, last_step=5), [1.5] * 4),
        (InterventionSpec([0], [5, 4, 3, 2], "time_varying", np.arange(4.0)), [3, 2, 1, 0]),
        (InterventionSpec([0], [2, 3, 4, 5], "time_varying", lambda t: t * t), [4, 9, 16, 25]),
    ],
)
def test_every_kind_is_a_function_of_the_step(spec, expected):
    assert spec.window == range(2, 6)
    np.testing.assert_allclose(spec(np.arange(1, 7)), [np.nan, *expected, np.nan], atol=1e-12)
    assert spec(3) == pytest.approx(expected[1])
    stored = InterventionSpec.from_dict(spec.to_dict(), last_step=spec.last_step)
    assert pickle.loads(pickle.dumps(stored)) == spec


def test_each_target_can_have_its_own_values_and_a_window_can_have_gaps():
    spec = InterventionSpec([2, 0], [1, 4], "time_varying", np.array([[1.0, 2], [3, 4]]))
    assert (spec.window, spec.steps) == (range(1, 5), [1, 4])
    np.testing.assert_array_equal(spec([4, 2]), [[3, 4], [np.nan, np.nan]])


def test_values_of_the_wrong_shape_are_refused():
    with pytest.raises(DataError, match=r"shape \(3,\) fit neither"):
        InterventionSpec([0], [1, 2], "time_varying", np.ones(3))(1)


@pytest.mark.parametrize("times", [[2], [2, 3, 4]])
def test_a_spelled_out_intervention_is_the_same_however_it_was_stored(times):
    spec = spelled_out(InterventionSpec([0], times, "hard", 1.0, last_step=4))
    assert (spec.times, spec.last_step) == ([2, 3, 4], None)
