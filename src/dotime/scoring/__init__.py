"""This package scores a model's predictions. Start at `evaluation.evaluate`.

A `task` says which queries are scored, and holds their true values. Given the `predictions`, it
builds `results`, which computes the `metrics` from their `sums` over each unit.

The predictions come from one of three places:

- A model (`evaluation`). `answering` collects its answers: `schedule` orders the calls, `runner`
  makes them through one of the `adapters`, and `checkpoint` saves the progress.
- A table (`self_reported`), which `prediction_table` reads. `unscored_run` makes such a table.
- Saved results (`rescoring`).

`bootstrap` computes the intervals. `results_file` saves and loads results, and `submission` turns
them into an entry for the DoTime authors' leaderboard.
"""
