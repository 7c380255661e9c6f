"""Set a regression's censored rows apart from the others, which alone make its posterior exist."""

from typing import Any, NamedTuple

import jax
import numpy as np

from jaxrobust.core import design
from jaxrobust.core.backend import is_traced
from jaxrobust.core.rows import take
from jaxrobust.regression.conditioning import Standardised, centre_and_scale, count_equal
from jaxrobust.regression.families import Family, is_jeffreys_rule, rounding_step
from jaxrobust.regression.fingerprint import fingerprint
from jaxrobust.regression.limits import grid_origin, to_grid
from jaxrobust.regression.observations import Observations, Subset
from jaxrobust_kernels.numerics.arrays import Array, Flag, namespace, operand
from jaxrobust_kernels.regression import CensoredRows, ScaledRows, padding

_SINGULAR = 1e-9


class Uncensored(NamedTuple):
    """The rows in which ties are counted, and False if traced ones leave no posterior."""

    data: Observations
    standardised: Standardised
    valid: Flag


def require_suitable(family: Family) -> None:
    """Refuse a family that cannot fit censored responses."""
    if family.law == "ep":
        raise ValueError("censored needs family=StudentT() or Normal(), not ExponentialPower().")
    if is_jeffreys_rule(family):
        raise ValueError(
            'prior="jeffreys-rule" is derived for exact responses; with censored, use the default.'
        )


def _exact(data: Observations) -> Array:
    assert data.sides is not None
    return padding.kept(data.sides == 0, data.y.num_present, False)


def uncensored(
    data: Observations, standardised: Standardised, intercept: bool, proper: Array
) -> Uncensored:
    """Without the censored rows. ``proper`` marks the coefficients that have a proper prior."""
    if data.sides is None:
        return Uncensored(data, standardised, np.True_)
    exact = _exact(data)
    if not is_traced(exact):
        if (count := exact.sum()) <= len(proper):
            raise ValueError(
                f"Only {count} of the {len(exact)} responses are not censored, and {len(proper)} "
                f"coefficients need more than {len(proper)}; check the limits."
            )
        if not is_traced(data.x.values):
            exact = exact | _completing_rank(data, exact, intercept, proper)
    subset, whole = Subset.of(exact), standardised.rows
    fields = {
        a: take(getattr(whole, a), subset.positions) for a in ("x", "y", "y_error", "x_error")
    }
    z = padding.kept(take(whole.z, subset.positions), subset.num_present)
    rows = ScaledRows(**fields, z=z, half=whole.half, num_present=subset.num_present)
    y = data.y._replace(values=take(data.y.values, subset.positions))
    valid: Flag = np.True_
    if is_traced(exact, data.x.values):
        present = padding.kept(np.ones(len(z), bool), subset.num_present)
        valid = design.whiten("x", rows.x[:, int(intercept) :], None, intercept, 0, present).valid
    num_equal = count_equal(y.values, subset.num_present, intercept)
    data = data._replace(y=y, positions=take(data.positions, subset.positions))
    return Uncensored(data, standardised._replace(rows=rows, num_equal=num_equal), valid)


def _completing_rank(data: Observations, exact: Array, intercept: bool, proper: Array) -> Array:
    """Censored rows that stand in for the priors of coefficients which no other row informs.

    Each adds one to the rows, to the rank and to the ties, and so leaves the bound on df as it is.
    """
    from scipy.linalg import qr

    x, chosen = np.asarray(data.x.values), np.zeros(len(exact), bool)
    eps = np.broadcast_to(data.x.eps, x.shape[1])
    if design.independent(x[exact], intercept, eps).all():
        return chosen
    flat, names = ~proper[int(intercept) :], design.labels(data.x.names, x.shape[1], False)
    informed = design.independent(x[exact][:, flat], intercept and not proper[0], eps[flat])
    if not informed.all():
        name = np.array(names, object)[flat][informed.argmin()]
        raise ValueError(
            f"Only censored rows tell the coefficient {name!r} from those before it, as when a "
            "whole category is censored, so its posterior need not exist. Give it a prior with "
            "coef_prior, or drop those rows."
        )
    table = np.c_[np.ones((len(x), int(intercept))), centre_and_scale(x, intercept, None)[0]]
    table /= np.maximum(1, abs(table).max(axis=1, keepdims=True))
    _, values, axes = np.linalg.svd(table[exact], full_matrices=False)
    null = axes[values <= max(_SINGULAR * values[0], values[-1])]
    chosen[qr(null @ table.T, mode="r", pivoting=True)[1][: len(null)]] = True
    return chosen


def remembered(data: Observations, family: Family) -> dict[str, Any]:
    """The fields of a ``RegressionModel`` that tell of its censoring."""
    if data.limits is None or data.sides is None:
        return {}
    y, sides, present = data.y.restored(), data.sides, data.y.num_present
    by_row, step = data.limits.by_row, rounding_step(family)
    return {
        "censored": data.limits,
        "num_censored": namespace(sides).stack([(sides == a).sum(dtype="int32") for a in (-1, 1)]),
        "pairing": fingerprint([y, *by_row], present) if by_row else None,
        "grid_origin": None if step is None else grid_origin(y, sides, present, step),
    }


def split(
    arrays: dict[str, Any], data: Observations, family: Family
) -> tuple[dict[str, Any], Array | None]:
    """A ``Target``'s arrays, with the censored rows in their own field; and ``num_present``."""
    if data.sides is None:
        return arrays, data.y.num_present

    def only(subset: Subset, rows: Any) -> Any:
        return jax.tree.map(
            lambda a: padding.kept(take(a.T, subset.positions), subset.num_present).T, rows
        )

    w, y, z, half = (arrays[name] for name in ("w", "y", "z", "half"))
    exact, others = Subset.of(_exact(data)), Subset.of(data.sides != 0)
    limits = y
    if (step := rounding_step(family)) is not None:  # Censoring starts at the inner edge of a cell.
        origin = grid_origin(data.y.values, data.sides, data.y.num_present, step)
        cells = to_grid(data.y.values, data.sides, origin, step) / step
        limits = y + half * (2 * cells - data.sides)
    censored = (
        only(others, CensoredRows(w, limits, z, operand(data.sides)))
        if len(others.positions)
        else None
    )
    fields = only(exact, {"w": w, "y": y, "z": z, "half": half})
    return arrays | fields | {"censored": censored}, exact.num_present
