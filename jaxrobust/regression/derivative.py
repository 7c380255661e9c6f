"""How a conditioned regression moves with its data.

A maximum of the likelihood is the same under any conditioning. So that is held fixed, and the
target is then linear in the data.
"""

import dataclasses
from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jaxrobust.core import checks
from jaxrobust.core.backend import is_traced
from jaxrobust.regression.conditioning import Units
from jaxrobust.regression.problem import RegressionProblem, in_dtype
from jaxrobust_kernels.batching import constant_unless
from jaxrobust_kernels.numerics.arrays import Array, Flag, operand
from jaxrobust_kernels.numerics.linalg import matmul
from jaxrobust_kernels.regression import Target, padding


def following(target: Target, problem: RegressionProblem, x: Any, y: Any, good: Flag) -> Target:
    """``target``, with derivatives in the ``x`` and ``y`` that it was prepared from if ``good``."""
    if not is_traced(x, y):
        return target
    dtype, positions = target.y.dtype, problem.baseline.positions

    def rows(name: str, given: Any) -> Array | None:
        if not is_traced(given) or isinstance(given, Mapping):  # That can only hold the mask.
            return None
        table = checks.numbers(name, given).astype(dtype).reshape(problem.num_rows, -1)
        table = table if positions is None else padding.kept(table[positions], target.num_present)
        return constant_unless(good, table)

    maps = _Maps.of(problem.units, problem.model.intercept, dtype)
    if (whole := problem.baseline.w) is not None:
        # A remote row was shortened, and so is its change.
        sizes = [jnp.abs(a).max(axis=0) for a in (target.w, whole)]
        factors = jnp.where(sizes[1] > 0, sizes[0] / sizes[1], 1)
        maps = maps._replace(factors=factors)
    w, y = _follow(target.w, target.y, rows("x", x), rows("y", y), maps)
    return dataclasses.replace(target, w=operand(w), y=operand(y))


class _Maps(NamedTuple):
    """What a unit of each predictor adds to a row's ``w`` and ``y``; and a unit of response.

    Attributes:
        factors: By which each row was shortened, if any may have been.
    """

    x_to_w: Array
    x_to_y: Array
    y_to_y: Array
    factors: Array | None = None

    @classmethod
    def of(cls, units: Units, intercept: bool, dtype: Any) -> "_Maps":
        """The intercept's column of ones never changes."""
        slopes = slice(int(intercept), None)
        maps = (
            units.mixing[slopes] / units.scale,
            -units.coef[slopes] / units.scale,
            1 / units.scale,
        )
        return in_dtype(cls(*maps), dtype)


@jax.custom_jvp
def _follow(
    w: Array, y: Array, given_x: Array | None, given_y: Array | None, maps: _Maps
) -> tuple[Array, Array]:
    return w, y


@_follow.defjvp
def _follow_jvp(inputs: Any, changes: Any) -> tuple[tuple[Array, Array], tuple[Array, Array]]:
    maps, (dw, dy, change_x, change_y, _) = inputs[-1], changes
    if change_x is not None:
        dw, dy = matmul(change_x, maps.x_to_w).T, matmul(change_x, maps.x_to_y)
    if change_y is not None:
        dy += change_y[:, 0] * maps.y_to_y
    if maps.factors is not None:
        dw, dy = dw * maps.factors[None], dy * maps.factors
    return _follow(*inputs), (dw, dy)
