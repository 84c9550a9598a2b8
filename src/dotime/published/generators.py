"""Work out from a manifest which of the DoTime generators made the suite.

The conventions of the published suites belong to their generators, not to their names. People make
training data with the same generators, and their build script records which one in the manifest.
"""

from typing import Any, NamedTuple

from dotime.format.manifest import Manifest
from dotime.published.registry import Release, find_release

# How each generator encodes `query_time`. With no clock, "time/span" equals "index/(T-1)".
GENERATOR_ENCODINGS = {
    "continuous": "time/span",
    "generic": "step",
    "identifiability": "index/T",
    "regime": "step",
}
MISORDERED_RELEASE = ("dot-Identifiability-v1", "1.0.0")
DEFAULT_FAMILY_SHARE = 0.15


class FamilyDraw(NamedTuple):
    """How the generic generator chose each episode's family of systems."""

    seed: int
    chain_share: float
    regime_share: float


class Origin(NamedTuple):
    """What a manifest says about how its shards should be read."""

    generator: str
    families: FamilyDraw | None  # None where they cannot be recovered
    is_misordered: bool | None  # whether x_obs has the faulty column order; None: look at the rows


def origin_of(manifest: Manifest) -> Origin | None:
    """Return how a suite was generated, or None if no DoTime generator wrote it.

    `Conventions` reads nothing else from a manifest, so this is part of an index's cache key.
    """
    if manifest.dotime:
        return None  # A copy may keep its original's keys, but it states every fact itself.
    release = find_release(manifest.name, manifest.version)
    if release and not release.has_shards(shard.md5 for shard in manifest.shards):
        release = None
    generator = release.generator if release else _stated_generator(manifest)
    if generator is None:
        return None
    families = _family_draw(manifest) if generator == "generic" else None
    return Origin(generator, families, _is_misordered(generator, release))


def _stated_generator(manifest: Manifest) -> str | None:
    stated = manifest.document.get("generator")
    # Other programs use the key too, so an unknown value counts only beside the script's own keys.
    is_from_script = _seeds_each_episode(manifest) and "config_hash" in manifest.document
    if isinstance(stated, str) and (stated in GENERATOR_ENCODINGS or is_from_script):
        return stated
    namesake = find_release(manifest.name)
    return namesake.generator if namesake else None


def _seeds_each_episode(manifest: Manifest) -> bool:
    return manifest.document.get("scheme") == "perepisode"


def _family_draw(manifest: Manifest) -> FamilyDraw | None:
    settings = manifest.document
    if not (_seeds_each_episode(manifest) or manifest.name == "dot-Generic-100k"):
        return None
    # A retry draws again from another seed, and an observation design renumbers the episodes.
    if settings.get("stability_retries") or settings.get("observation"):
        return None
    seed = settings.get("seed")
    chain_share = settings.get("chain_prob", DEFAULT_FAMILY_SHARE)
    regime_share = settings.get("regime_switching_prob", DEFAULT_FAMILY_SHARE)
    if isinstance(seed, int) and _is_share(chain_share) and _is_share(regime_share):
        return FamilyDraw(seed, chain_share, regime_share)
    return None


def _is_share(value: Any) -> bool:
    return isinstance(value, int | float) and 0 <= value <= 1


def _is_misordered(generator: str, release: Release | None) -> bool | None:
    if generator != "identifiability":
        return False
    if release is None:
        return None
    return (release.name, release.version) == MISORDERED_RELEASE
