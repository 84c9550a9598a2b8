"""Scoring is one line: a `task` and its `predictions` -> `metrics` and their `sums` -> `results`.

Predictions come from one of three places:

- a model (`evaluation`), whose answers `answering` collects. The `schedule` orders its calls, the
  `runner` makes them through one of the `adapters`, and a `checkpoint` keeps the answers;
- a table (`self_reported`), whose keys `prediction_table` reads. `unscored_run` makes such a table;
- saved results (`rescoring`).

Results get their intervals from `bootstrap`, and leave as a `results_file` or a `submission`.
"""
