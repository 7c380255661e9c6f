"""The data of a regression, checked, and without the rows that ``where`` leaves out.

A concrete mask drops rows. A traced one cannot, so it moves the kept rows to the front.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from jaxrobust.core import checks, design
from jaxrobust.core.backend import is_traced, refuse_derivatives
from jaxrobust.core.options import from_columns
from jaxrobust.core.rows import take, without_offset
from jaxrobust.regression.limits import NAMES, Limits, censor, checked, pair, warn_of_missed_piles
from jaxrobust_kernels.numerics.arrays import Array
from jaxrobust_kernels.regression import padding


class Argument(NamedTuple):
    """One argument: traced, or else NumPy float64.

    Attributes:
        eps: The relative rounding with which it was given.
        origin: What has been subtracted from ``values``; zero unless the mask is traced.
        num_present: Under a traced mask, the number of kept rows. Copies of the first follow them.
    """

    values: Array
    eps: Array
    names: tuple[str, ...] | None = None
    origin: Array = np.zeros(())
    num_present: Array | None = None

    def restored(self) -> Array:
        """``values``, with the origin added back."""
        if self.num_present is None:
            return self.values
        return self.values + self.origin[None]

    def has_full_rank(self, name: str, intercept: bool) -> Array:
        """Whether predictors are finite and independent. Concrete ones raise if they are not."""
        present = padding.kept(np.ones(len(self.values), bool), self.num_present)
        return design.whiten(name, self.values, self.names, intercept, self.eps, present).valid


class Subset(NamedTuple):
    """The rows that a mask keeps. If it is traced, copies of the first follow those rows."""

    positions: Array
    num_present: Array | None

    @classmethod
    def of(cls, mask: Array) -> "Subset":
        """``num_present`` is None if the mask is concrete."""
        if not is_traced(mask):
            return cls(np.flatnonzero(mask), None)
        # The cumulative sums of jnp.flatnonzero can fail to compile for a GPU, in JAX 0.12.
        index, count = jnp.argsort(~mask, stable=True), mask.sum(dtype="int32")
        return cls(padding.kept(index, count, index[0]), count)


class Observations(NamedTuple):
    """Predictors, responses, and predictors of the scale.

    Attributes:
        dtype: The float to sample in.
        on_device: Whether results are to be JAX arrays.
        num_given: The number of rows before any was left out.
        num_kept: The number that ``where`` keeps, or None without it.
        positions: Each row's number among those given.
        where: The mask, or None.
        limits: Those of the rows, at which ``y`` is if it was beyond them; or None.
        sides: With limits, each row's, as ``limits.censor`` gives them.
    """

    x: Argument
    y: Argument
    z: Argument
    dtype: DTypeLike
    on_device: bool
    num_given: int
    num_kept: Array | None
    positions: Array
    where: Array | None
    limits: Limits | None
    sides: Array | None


def observe(
    x: Any, y: Any, scale_x: Any, where: Any, censored: Any, intercept: bool
) -> Observations:
    """Check the data arguments of ``sample_regression``."""
    x, options = from_columns(x, where=where, **dict(zip(NAMES, pair(censored), strict=True)))
    checks.require_aligned(y, x=x, scale_x=scale_x, **options)
    for each in x, scale_x:
        checks.require_aligned(each, **options)
    where, given = checks.mask(options["where"]), (x, y, scale_x)
    x_eps, y_eps, z_eps = map(design.precision, given)
    # Concrete data are conditioned on the host, in float64, wherever they were given.
    x, y, z = (np.asarray(a) if isinstance(a, jax.Array) and not is_traced(a) else a for a in given)
    y = design.response(y, where)
    x, names = design.predictors("x", x, len(y), where)
    z, scale_names = design.predictors("scale_x", z, len(y), where)
    limits, sides = checked((options[NAMES[0]], options[NAMES[1]]), len(y), where), None
    if limits is not None:
        y, sides = censor(y, limits, y_eps)
    x, y, z = refuse_derivatives("A regression's posterior", (x, y, z))
    arrays = [a for a in (*given, x, y, z) if isinstance(a, jax.Array)]
    floats = [a.dtype for a in arrays if a.dtype.kind not in "biu"]
    dtype = jnp.result_type(jnp.float32, *floats) if floats else jnp.result_type(float)
    parts = Argument(x, x_eps, names), Argument(y, y_eps), Argument(z, z_eps, scale_names)
    num_kept = None if where is None else where.sum(dtype="int32")

    def kept(part: Argument, centred: bool) -> Argument:
        if where is None or not is_traced(where):
            return part if where is None else part._replace(values=take(part.values, positions))
        if not part.values.size:
            return part
        origin: Array
        values, origin = part.values, jnp.zeros(part.values.shape[1:], dtype)
        if not is_traced(values):
            values, origin = without_offset(values, where, dtype, centred)
        return part._replace(values=take(values, positions), origin=origin, num_present=num_kept)

    positions, num_present = Subset.of(np.ones(len(y), bool) if where is None else where)
    x, responses, z = map(kept, parts, (intercept, intercept, True))
    on_device = bool(arrays) or is_traced(where)
    if limits is not None and sides is not None:
        sides = padding.kept(take(sides, positions), num_present)
        limits = Limits(*(take(a, positions) if a.ndim else a for a in limits))
        warn_of_missed_piles(responses.values, sides, limits)
    rows = len(y), num_kept, positions, where
    return Observations(x, responses, z, dtype, on_device, *rows, limits, sides)
