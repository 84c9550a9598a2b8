"""This module has the jobs that import the tumour benchmark from arrays and score AR1 on it.

Each job repeats a sample of the test sequences as new patients, and prints its own time in seconds.
"""

from pathlib import Path

FULL_SIZE = 50  # copies of the sample, for about 560,000 episodes

_ARRAYS = """
import dotime, numpy as np, time
data = np.load({file!r})
doses = np.stack([data["chemo_application"], data["radio_application"]], axis=-1)
runs = np.dstack([data["cancer_volume"], np.pad(doses, [(0, 0), (1, 0), (0, 0)])[:, :-1]])
length, patient = data["sequence_lengths"] + 1, data["patient_ids_all_trajectories"]
left = (length[:, None] - np.arange(runs.shape[1]))[..., None]
in_plan = (left > 0) & (left <= 5)
sample = dict(
    x_int=runs,
    driven=in_plan & [False, True, True],
    queries=in_plan & [True, False, False],
    length=length,
)
arrays = {{name: np.concatenate([array] * {copies}) for name, array in sample.items()}}
patients = dict(
    unit=np.concatenate([patient + copy * (patient.max() + 1) for copy in range({copies})]),
    type=np.tile(data["patient_types"], {copies}),
)
start = time.perf_counter()
"""
_JOB = """
names = ["volume", "chemo", "radio"]
suite = dotime.from_arrays(**arrays, var_names=names, episodes=patients, static=["type"])
dotime.evaluate("AR1", suite).pooled
print(time.perf_counter() - start)
"""


def arrays_alone(data: Path, copies: int = FULL_SIZE) -> str:
    """Its memory is the caller's own, to be taken off that of `import_and_score`."""
    return _ARRAYS.format(file=str(data / "tumour" / "test_sequences.npz"), copies=copies)


def import_and_score(data: Path, copies: int = FULL_SIZE) -> str:
    return arrays_alone(data, copies) + _JOB
