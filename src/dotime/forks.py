"""Raise an error in a forked process where Polars would hang.

A fork does not copy Polars' threads, so the child would wait for them for ever. No portable call
tells whether they have started, so the guard assumes that they have once Polars is imported.
"""

import os
import sys

from dotime.errors import UsageError

_forked_with_polars = False


def can_use_polars() -> bool:
    return not _forked_with_polars


def require_polars(action: str) -> None:
    if _forked_with_polars:
        raise UsageError(
            f"{action} needs Polars, which can hang in a process that was forked after Polars was "
            "imported; do this before starting the workers, or start them with 'spawn'"
        )


def _after_fork() -> None:
    global _forked_with_polars
    _forked_with_polars = "polars" in sys.modules


if hasattr(os, "register_at_fork"):  # Windows cannot fork
    os.register_at_fork(after_in_child=_after_fork)
