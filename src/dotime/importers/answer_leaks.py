"""Refuses variables that are constant within an episode and give its answer away.

A final outcome that is repeated on every row is in every history, where a model can copy it.
"""

from collections.abc import Callable, Sequence

import numpy as np

from dotime.core.ragged import Array, Ragged
from dotime.errors import DataError
from dotime.importers.patterns import FIRST_LOOK
from dotime.importers.slabs import Declared, Slab


def refuse_copied_answers(
    slabs: Sequence[Slab],
    queries_of: Callable[[Slab], Ragged],
    is_asked: Array,
    declared: Declared,
    origin: str,
) -> None:
    """Raise if a variable never changes, and always equals the last answer for another variable.

    `is_asked` flags the variables that some query asks for. Other constants, such as an age, are
    ruled out within the first few episodes.
    """
    is_driver = declared.flags(declared.facts.drivers)
    suspects: dict[int, _Suspect] | None = None
    for slab in slabs:
        if suspects is None:
            first_run = slab.history[: slab.length[0]]
            changes = np.fmin.reduce(first_run) < np.fmax.reduce(first_run)
            constants = np.flatnonzero(~changes & ~declared.flags(declared.facts.hidden)).tolist()
            suspects = {var: _Suspect(var, is_asked, len(slab.arms)) for var in constants}
        answers = _last_answers(slab, queries_of(slab)) if suspects else np.empty(0)
        for var, suspect in list(suspects.items()):
            if not suspect.fits(slab, answers, is_driver[var]):
                del suspects[var]
        if not suspects:
            return
    for var, suspect in (suspects or {}).items():
        for target in suspect.copied_targets():
            raise DataError(
                f"{origin}the variable {declared.names[var]!r} never changes within an episode and "
                f"equals the answers for {declared.names[target]!r}, so a model could copy them. "
                "Drop it, declare it hidden, or move it to the table of episodes"
            )


def _last_answers(slab: Slab, queries: Ragged) -> Array:
    """Return each arm's value at each variable's last query, as (episodes, arms x variables)."""
    cells = np.full((len(slab), slab.width), -1)
    np.maximum.at(cells, (queries.rows, queries.values % slab.width), queries.values)
    return np.hstack([np.where(cells >= 0, arm.ravel()[cells], np.nan) for arm in slab.arms])


class _Suspect:
    """A variable that may be a copy of an answer, with the answers that it has matched so far."""

    def __init__(self, var: int, is_asked: Array, n_arms: int) -> None:
        self._var, self._width = var, len(is_asked)
        self._columns = np.flatnonzero(np.tile(is_asked & (np.arange(self._width) != var), n_arms))
        # These are the least and the greatest of the answers that it has matched.
        self._range = np.full((2, len(self._columns)), np.nan)

    def fits(self, slab: Slab, answers: Array, is_driver: bool) -> bool:
        """Compare it with the answers of some more episodes, and tell if it is still a suspect."""
        series = Ragged(slab.history[:, self._var], slab.length)
        levels = np.fmin.reduceat(series.values, slab.starts)
        if (levels < np.fmax.reduceat(series.values, slab.starts)).any():
            return False
        # A final outcome that is given only at the end is shown to no model.
        n_shown = slab.length if is_driver else np.minimum(slab.onset, slab.length - 1)
        is_shown = series.any(np.isfinite(series.values), first=n_shown)
        for episodes in np.split(np.flatnonzero(is_shown), [FIRST_LOOK]):
            own = answers[np.ix_(episodes, self._columns)]
            # A copy may have passed through float32.
            is_equal = np.isclose(own, levels[episodes, None], rtol=1e-6, atol=0) | np.isnan(own)
            seen = np.vstack([self._range, own])
            self._range = np.stack([np.fmin.reduce(seen), np.fmax.reduce(seen)])
            holds = is_equal.all(axis=0)
            self._columns, self._range = self._columns[holds], self._range[:, holds]
        return len(self._columns) > 0

    def copied_targets(self) -> Array:
        """Return the variables whose answers this one copies.

        Answers that are equal in all episodes, as for a rare event, reveal nothing and are left
        out.
        """
        least, greatest = self._range
        targets: Array = self._columns[least < greatest] % self._width
        return targets
