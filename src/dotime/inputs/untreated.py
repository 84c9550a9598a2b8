"""The Problem that asks what would happen without the intervention."""

from dataclasses import replace

from dotime.core.intervention import InterventionSpec, InterventionType
from dotime.inputs.problem import Problem


def without_intervention(problem: Problem) -> Problem:
    """All else stays as it is, so the history ends where it did."""
    return replace(problem, intervention=InterventionSpec([], [], InterventionType.HARD, 0.0))
