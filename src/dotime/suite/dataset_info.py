"""Holds the facts about a shared suite that both its data set card and Croissant file state."""

from dotime.format.manifest import Manifest
from dotime.published.registry import Release, all_releases

SHARDS = "shard-*.parquet"

COLUMNS = {
    "scm_id": "The number of the simulated system, or -1.",
    "structure": "The name of its causal structure, or empty.",
    "tier": "Its level of difficulty, or 0.",
    "n_vars": "N, the number of variables.",
    "length": "T, the number of steps.",
    "x_obs": "The run without the intervention: T x N values, step by step. NaN is missing.",
    "x_int": "The run under the intervention, in the same layout.",
    "intervention_json": "The intervention's variables, steps, type and values, as JSON.",
    "query_target": "For each query, the variable to predict.",
    "query_time": "For each query, its time. Its step is query_time_idx in metadata_json.",
    "y_true": "For each query, the true value.",
    "metadata_json": "All else that is known of the episode, as JSON.",
    "obs_times": "The time of each step, or null if that is the step's number.",
    "obs_mask": "Which cells of x_obs were observed, or null if that is not recorded.",
}

WITHOUT_ANSWERS = (
    "This is a test set without its answers. It holds only what a model may see: the histories, "
    "the interventions, the queries, and any inputs whose future is known. Every other value is "
    "NaN. Its organisers keep the answers, and score the predictions that you send them."
)

# The SPDX names of the licences usual for data, with their identifiers on the Hugging Face Hub.
_SAME_ON_THE_HUB = (
    *("Apache-2.0", "BSD-2-Clause", "BSD-3-Clause", "GPL-3.0", "MIT", "MPL-2.0", "Unlicense"),
    *("CC0-1.0", "CC-BY-3.0", "CC-BY-4.0", "CC-BY-SA-3.0", "CC-BY-SA-4.0", "CC-BY-ND-4.0"),
    *("CC-BY-NC-4.0", "CC-BY-NC-SA-4.0", "CC-BY-NC-ND-4.0"),
    *("CDLA-Permissive-2.0", "CDLA-Sharing-1.0"),
)
LICENCES = {name: name.lower() for name in _SAME_ON_THE_HUB}
LICENCES |= {"ODbL-1.0": "odbl", "ODC-By-1.0": "odc-by", "PDDL-1.0": "pddl"}


def spdx_name_of(licence: str) -> str | None:
    """Return the SPDX name of a well-known licence in any spelling, such as "cc by 4.0"."""
    wanted = "-".join(licence.lower().split())
    return next((name for name in LICENCES if name.lower() == wanted), None)


def published_original(manifest: Manifest) -> Release | None:
    """Find the published suite that this one was saved from, by the DOI that a copy keeps."""
    doi = manifest.dotime.get("doi")
    return next((release for release in all_releases() if release.doi == doi), None)
