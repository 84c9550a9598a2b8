"""Makes the episodes and the manifest of a test set without its answers.

Each episode is rebuilt from its `Problem`, which holds only what a model may see. Copying the
episode and blanking the answers would be unsafe, since anything overlooked would be published.
"""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import Any

import numpy as np

from dotime.core.episode import Episode
from dotime.core.facts import Facts
from dotime.core.input_limits import InputLimits
from dotime.core.metadata import read_facts, with_facts, with_state_at_onset
from dotime.core.ragged import Array
from dotime.inputs.problem import Problem, problems_in
from dotime.inputs.visibility import Shown
from dotime.store.admission import OpenedSuite
from dotime.store.reader import EpisodeReader
from dotime.suite.dataset_info import published_original

# The copy keeps only these manifest keys. Any other could hold a seed, a digest of the answers, or
# a remark on them.
KEPT_HEADER = ("name", "version", "license")
KEPT_SECTION = ("description", "inputs")


def public_manifest(
    original: OpenedSuite, header: dict[str, Any], section: dict[str, Any]
) -> tuple[dict[str, Any], dict[str, Any]]:
    """Return the manifest's top-level keys and "dotime" section, with only the safe keys."""
    kept = {key: section[key] for key in KEPT_SECTION if key in section}
    kept["answers_in"] = original.manifest.answers_in or original.manifest.name
    if original.release or published_original(original.manifest):
        kept["doi"] = section["doi"]  # a published suite's licence asks for credit
    return {key: header[key] for key in KEPT_HEADER if key in header}, kept


def ids_for_scoring(reader: EpisodeReader, ids: Iterable[int]) -> list[int]:
    """Return the ids that these episodes have in the suite that holds their answers."""
    if reader.suite.manifest.answers_in is None:
        return list(ids)
    sources = {episode: read_facts(reader.metadata(episode)).source_episode for episode in ids}
    return [episode if source is None else source for episode, source in sources.items()]


def public_episodes(
    reader: EpisodeReader, ids: list[int], limits: InputLimits
) -> Iterator[Episode]:
    """Yield an episode without answers for each id. It gives the same Problem as the original."""
    for chunk in reader.chunks(ids, make_copies=False):
        shown = Shown(chunk, limits=limits)
        sources = ids_for_scoring(reader, chunk.rows.episode.tolist())
        for slot, problem in enumerate(problems_in(shown, fill=False)):
            facts = _facts(problem)._replace(
                source_episode=sources[slot],
                # A Problem has no step for a query of the history that was cut away.
                query_steps=tuple(chunk.rows.query_step[slot].tolist()),
                absent_arm=chunk.rows.absent_arm[slot],
                hidden=tuple(np.flatnonzero(shown.hidden[slot]).tolist()),
            )
            yield _episode(problem, facts, has_state=len(chunk.rows.state_at_onset[slot]) > 0)


def _facts(problem: Problem) -> Facts:
    graph, values = problem.graph, problem.intervention.values
    has_names = problem.var_names != [f"x{var}" for var in range(problem.n_vars)]
    return Facts(
        own_schedules=not callable(values) and bool(np.isnan(values).any()),
        var_names=tuple(problem.var_names) if has_names else None,
        latent_names=tuple(graph["latent"]) if graph else (),
        edges=tuple(map(tuple, graph["edges"])) if graph else None,
        drivers=tuple(problem.drivers),
        static=tuple(problem.static),
    )


def _episode(problem: Problem, facts: Facts, *, has_state: bool) -> Episode:
    """Rebuild an episode from its Problem. Rows that `with_inputs` cut stay, but are empty."""
    first, spec = problem.first_step, problem.intervention
    empty = np.full((first + problem.length, problem.n_vars), np.nan, problem.x_obs.dtype)
    shown = empty.copy()
    shown[first:] = np.where(problem.obs_mask, problem.x_obs, np.nan)
    x_obs, x_int = (empty, shown) if facts.absent_arm == "obs" else (shown, empty)

    steps = np.array(facts.query_steps, np.int64)
    times_are_steps = np.array_equal(problem.query_time, problem.query_time_idx)
    metadata = with_facts(problem.static, facts)
    if has_state and problem.onset:
        metadata = with_state_at_onset(metadata, shown[first + problem.onset - 1].tolist())
    return Episode(
        x_obs,
        x_int,
        replace(spec, times=[first + step for step in spec.times]),
        # The format wants the value at each query's cell. That is NaN, unless the history has it.
        y_true=(x_obs if facts.absent_arm == "int" else x_int)[steps, problem.query_target],
        query_target=problem.query_target,
        query_time=steps if times_are_steps else problem.query_time,
        structure=problem.structure,
        metadata=metadata,
        obs_times=_clock(problem),
    )


def _clock(problem: Problem) -> Array | None:
    """Return the times, or None if they are the steps. Empty rows get made-up earlier times."""
    first, times = problem.first_step, problem.times
    if not first:
        own: Array | None = problem.obs_times
        return own
    if np.array_equal(times, first + np.arange(len(times))):
        return None
    tick = max(1, 2 * np.spacing(abs(times[0])))  # a huge time would absorb a tick of 1
    return np.concatenate([times[0] - tick * np.arange(first, 0, -1), times])
