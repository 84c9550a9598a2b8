"""Support for the suites that dotime 0.3.0 stored.

That release accepted a graph that does not match the variables, and intervention values that could
be per time or per target. It also put an episode into any unit whose name equalled the episode's
id. Its suites are still indexed as it read them.

It also renamed a suite to a hidden folder while replacing it, and a kill could leave it there.
"""

import os
from contextlib import suppress
from pathlib import Path

from dotime.format.manifest import MANIFEST, Manifest

PREVIOUS_SUFFIX = ".dotime-previous"


def is_from_first_release(manifest: Manifest) -> bool:
    return bool(manifest.dotime) and manifest.document.get("package_version") == "0.3.0"


def previous_copy(folder: Path) -> Path:
    return folder.with_name(f".{folder.name}{PREVIOUS_SUFFIX}")


def restore_interrupted(folder: Path) -> None:
    """Restore a suite that was left in its hidden folder, unless another has taken its place."""
    if folder.name and not os.path.lexists(folder / MANIFEST):
        with suppress(OSError):
            previous_copy(folder).rename(folder)


def restore_all_interrupted(root: Path) -> None:
    for previous in root.glob(f".*{PREVIOUS_SUFFIX}"):
        restore_interrupted(root / previous.name[1:].removesuffix(PREVIOUS_SUFFIX))
