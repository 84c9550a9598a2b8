"""The columns of the index that describe each episode's intervention."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from dotime.core.intervention import InterventionSpec, doubt_about_shape, driven_steps
from dotime.core.ragged import Ragged, spans
from dotime.errors import DataError
from dotime.format.rows import Rows, check_range, map_rows, refuse


def intervention_columns(rows: Rows, last_steps: Sequence[int | None]) -> dict[str, Any]:
    cells = rows.interventions
    treated = _indices([cell["targets"] for cell in cells])
    check_range("the intervention's target", treated, rows.n_vars, "variables")
    refuse(
        np.array([len(set(cell["targets"])) for cell in cells]) < treated.sizes,
        lambda i: f"the intervention's targets {cells[i]['targets']} repeat a variable",
    )
    steps = list(map(driven_steps, [cell["times"] for cell in cells], last_steps))
    ends = _indices([(own[0], own[-1]) if own else () for own in steps])
    check_range("the intervention's step", ends, rows.length, "rows")
    is_driven, (onset, last) = ends.sizes > 0, np.zeros((2, len(rows)), np.int64)
    onset[is_driven], last[is_driven] = ends.values[::2], ends.values[1::2]
    gapped = Ragged.from_lists(None if isinstance(own, range) else own for own in steps)
    window = spans(onset, (last - onset + 1) * (gapped.sizes > 0))
    timed = spans(onset, (last - onset + 1) * (is_driven & (rows.obs_times.sizes > 0)))
    timed = timed.keep(timed.each(gapped.sizes == 0) | gapped.contains(timed))
    levels, misfits = zip(*map_rows(_levels, zip(cells, last_steps, strict=True)), strict=True)
    return {
        "intervention_type": [cell["intervention_type"] for cell in cells],
        "treated": treated.to_arrow(),
        "onset_step": pa.array(onset, mask=~is_driven),
        "last_step": pa.array(last, mask=~is_driven),
        "driven_steps": gapped.to_arrow(empty_as_null=True),
        "in_window": window.like(gapped.contains(window)).to_arrow(empty_as_null=True),
        "driven_times": timed.like(rows.obs_times.at(timed)).to_arrow(empty_as_null=True),
        "levels": Ragged.from_arrow(pa.array(levels, pa.list_(pa.float64()))).to_arrow(
            finite_only=True
        ),
        "misfit": pa.array(misfits, pa.string()),
    }


def _indices(lists: list[Any]) -> Ragged:
    try:
        return Ragged.from_lists(lists)
    except OverflowError:
        return Ragged.from_lists(lists, object)  # which `check_range` then refuses


def _levels(cell_and_last_step: tuple[dict[str, Any], int | None]) -> tuple[Any, str | None]:
    """The values, and a complaint if their shape can be read in two ways."""
    cell, last_step = cell_and_last_step
    if cell["values"]["kind"] == "scalar":
        return [cell["values"]["data"]], None
    try:
        spec = InterventionSpec.from_dict(cell, last_step=last_step)
        return spec.levels().ravel(), doubt_about_shape(
            cell["values"].get("data"), spec.times, spec.targets
        )
    except DataError:
        raise
    except (ValueError, TypeError, AttributeError, ArithmeticError) as error:
        raise DataError(f"intervention_json.values: {error}") from None
