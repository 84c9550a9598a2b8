"""Convert Interfere files to episodes, and such episodes back to files."""

import json
import zipfile
from collections.abc import Iterable, Iterator
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import numpy as np

from dotime.core.episode import Episode
from dotime.core.facts import Facts
from dotime.core.intervention import InterventionSpec, InterventionType
from dotime.core.metadata import FILE_LAYOUT, file_layout, with_facts
from dotime.core.numbers import to_numpy
from dotime.errors import DataError, UsageError
from dotime.format.manifest import stays_inside
from dotime.interfere.discovery import JsonFile
from dotime.interfere.document import join_segments, split_segments
from dotime.interfere.scenario import Scenario
from dotime.progress import progress

CAVEAT = "Scales differ by thousands between systems; do not pool raw values or errors."


def read_episodes(files: dict[str, JsonFile], first: int, faults: list[str]) -> Iterator[Episode]:
    """Yield an episode for each file, numbered from `first`. Report a bad file in `faults`."""
    with ExitStack() as stack:
        paths = {file.archive for file in files.values() if file.archive}
        archives = {path: stack.enter_context(zipfile.ZipFile(path)) for path in paths}
        for number, (name, file) in enumerate(files.items(), first):
            try:
                document = file.read(archives)
            except DataError as error:
                faults.append(f"{file.origin}: {error}")
            else:
                yield to_episode(name, document, scm_id=number)


def to_episode(name: str, document: dict[str, Any], scm_id: int) -> Episode:
    times, x_obs, x_int, layout = join_segments(document)
    length, n_vars = x_obs.shape
    onset = length - len(document["forecast_times"])
    drivers, driven = document["forecast_exog_idxs"], document["causal_resp_exog_idxs"]
    outside, driven_in_both = set(driven), set(drivers)
    treated = [var for var in driven if var not in driven_in_both]
    target = document.get("target_idx")
    asked = [var for var in range(n_vars) if var not in outside] if target is None else [target]
    steps = np.arange(onset + 1, length).repeat(len(asked))
    columns = np.tile(np.array(asked, dtype=np.int64), length - onset - 1)
    *folders, stem = name.split("/")
    facts = Facts(
        name=name,
        variant=folders[-1] if folders else None,
        unit=stem,
        query_steps=tuple(steps.tolist()),
        shared_noise="unknown",  # Equal histories do not show whether the later noise is shared.
        drivers=tuple(drivers),
        initial_steps=layout["rows"]["initial_condition"],
    )
    window = list(range(onset, length))
    return Episode(
        x_obs,
        x_int,
        InterventionSpec(treated, window, InterventionType.TIME_VARYING, x_int[onset:, treated]),
        y_true=x_int[steps, columns],
        query_target=columns,
        query_time=steps,
        structure=stem,
        scm_id=scm_id,
        metadata=with_facts({FILE_LAYOUT: layout}, facts),
        obs_times=times,
    )


def scenario_of(episode: Episode) -> Scenario:
    layout = file_layout(episode.metadata)
    if not layout:
        raise UsageError(f"episode {episode.id} has no scenario: it is not from an Interfere file")
    arrays = map(to_numpy, (episode.obs_times, episode.x_obs, episode.x_int))
    return Scenario(split_segments(layout, *arrays))


def write_files(episodes: Iterable[Episode], count: int, folder: Path) -> None:
    with progress("Exporting", count, "files") as advance:
        for episode in episodes:
            document, name = episode.scenario.document, f"{episode.name or episode.id}.json"
            if not stays_inside(name):
                raise DataError(f"episode {episode.id}: the name {name!r} leaves the output folder")
            path = folder / name
            if path.exists():
                raise DataError(f"episode {episode.id}: another episode is also written as {name}")
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text(json.dumps(document, default=np.ndarray.tolist), encoding="ascii")
            advance(1)
