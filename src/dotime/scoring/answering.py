"""This module collects a model's answers for `evaluate` and `predict`.

It manages the workers, the checkpoint and the progress bar.
"""

from collections.abc import Callable
from contextlib import ExitStack, closing
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from dotime.core.numbers import whole_number
from dotime.core.ragged import Floats
from dotime.errors import unknown
from dotime.files import StrPath
from dotime.progress import progress
from dotime.scoring.checkpoint import Checkpoint, confirm_answers
from dotime.scoring.predictions import Predictions
from dotime.scoring.runner import Runner
from dotime.scoring.schedule import predicting


@dataclass
class RunOptions:
    """The arguments of `evaluate` and `predict` that say how the model is run."""

    on_error: str
    batch_size: int
    workers: int
    executor: Any
    checkpoint: StrPath | None

    def __post_init__(self) -> None:
        if self.on_error not in ("raise", "record"):
            raise unknown("on_error", self.on_error, ["raise", "record"])
        self.batch_size = whole_number("batch_size", self.batch_size, 1)
        self.workers = whole_number("workers", self.workers, 1)


def describe_model(model: Any, name: str | None, seed: int) -> dict[str, Any]:
    """Return what results and checkpoints record about the model."""
    name = name or getattr(model, "name", None) or getattr(model, "__name__", type(model).__name__)
    revision = getattr(model, "revision", None)
    return {
        "model": str(name),
        "seed": whole_number("seed", seed),
        "revision": revision if isinstance(revision, str) else None,
    }


def collect_answers(
    runner: Runner,
    predictions: Predictions,
    options: RunOptions,
    *,
    label: str,
    identity: Callable[[], dict[str, Any]],
    priorities: Callable[[Predictions], list[Floats]],
) -> None:
    """Fill `predictions` with the model's answers.

    `identity` describes the model and what it is asked, and a checkpoint must match it. On
    resuming, some episodes are asked again to check that the model has not changed. They include
    those with the largest values in each array that `priorities` returns.
    """
    ids, checkpoint = predictions.episodes, None
    call_size = options.batch_size if runner.adapter.takes_batches else 1
    with ExitStack() as stack:
        ask = stack.enter_context(predicting(runner, call_size, options.workers, options.executor))
        if options.checkpoint is not None:
            path = Path(options.checkpoint).expanduser()
            checkpoint = Checkpoint(path, identity() | _inputs(runner))
            checkpoint.restore(predictions)
            meanwhile = confirm_answers(
                path, runner.index, predictions, ask, priorities(predictions)
            )
            stack.enter_context(checkpoint.appending())
            for found in meanwhile:
                predictions.add(found)
                checkpoint.keep(found)

        advance = stack.enter_context(progress(label, len(ids), "episodes"))
        advance(int(predictions.is_done.sum()))
        for found in stack.enter_context(closing(ask(ids[~predictions.is_done]))):
            predictions.add(found)
            if checkpoint:
                checkpoint.keep(found)
            advance(1)


def _inputs(runner: Runner) -> dict[str, Any]:
    return {
        **runner.suite.source.limits._asdict(),
        "both_arms": runner.both_arms,
        "mask_aware": bool(getattr(runner.model, "mask_aware", False)),
    }
