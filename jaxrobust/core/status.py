"""Why a result can or cannot be trusted, and what to try next."""

import enum

import numpy as np

from jaxrobust_kernels.numerics.arrays import Array, Flag, namespace
from jaxrobust_kernels.status import Outcome


class Status(enum.IntEnum):
    """Why a result can or cannot be trusted. Results hold these codes as integers."""

    OK = Outcome.OK.value
    NOT_CONVERGED = Outcome.NOT_CONVERGED.value
    INVALID_INPUT = Outcome.INVALID_INPUT.value
    LOW_PRECISION = Outcome.LOW_PRECISION.value
    OUT_OF_RANGE = Outcome.OUT_OF_RANGE.value
    UNSTABLE = 5
    NOT_MIXED = 6
    DIVERGED = 7
    COLLAPSED = 8
    INFLUENTIAL = 9
    NO_SHAPE = Outcome.NO_SHAPE.value
    UNDETERMINED = Outcome.UNDETERMINED.value

    @property
    def advice(self) -> str:
        """What happened, and what to try next."""
        return _ADVICE[self]


_ADVICE = {
    Status.OK: "the optimality conditions hold",
    Status.NOT_CONVERGED: (
        "the solver ran out of steps; raise max_steps, enable jax_enable_x64 or, for your own "
        "loss, check that it is smooth and has a minimum"
    ),
    Status.INVALID_INPUT: (
        "traced input was bad (an untraced call names the argument), the data or the atoms of the "
        "base measure overflow the dtype (rescale them), or your own function was not finite"
    ),
    Status.LOW_PRECISION: (
        "the dtype is too coarse for the spread of the result, the tolerance, the base measure or "
        "a direction this close to the unit sphere; centre the data or enable jax_enable_x64"
    ),
    Status.OUT_OF_RANGE: (
        "the answer lies among rows too remote for the dtype; remove them or enable jax_enable_x64"
    ),
    Status.UNSTABLE: (
        "ties, collinearity or a single row decide the plug-in curvature; use the posterior"
    ),
    Status.NOT_MIXED: (
        "the chains disagree or are too short; raise num_warmup and num_draws. If the default "
        "sampler still fails, outlying rows may have split the posterior into distant modes"
    ),
    Status.DIVERGED: 'NUTS lost its trajectory, so a region may be missed; use sampler="gibbs"',
    Status.COLLAPSED: (
        "the scale falls to zero around rows that are fitted to within the dtype's precision; "
        "centre y, raise df_min, give its rounding, or drop the columns of scale_x that single "
        "those rows out"
    ),
    Status.INFLUENTIAL: (
        "leaving the row out changes the posterior too much for importance sampling; refit "
        "without it"
    ),
    Status.NO_SHAPE: (
        "too much weight lies on one line or plane for Tyler's shape to exist, as with ties or "
        "under ten rows per column; use the median with affine=True"
    ),
    Status.UNDETERMINED: (
        "the loss is level in some direction, to within rounding; drop redundant parameters, "
        "centre the data, start nearer, or add a penalty or a prior"
    ),
}


def worst(status: Array, axis: int) -> Array:
    """One status for several along ``axis``. Invalid input, which gives NaN, outranks the rest."""
    invalid = (status == Status.INVALID_INPUT).any(axis=axis)
    return namespace(status).where(invalid, np.int32(Status.INVALID_INPUT), status.max(axis=axis))


def flagged(status: Array, found: Flag, fault: Status = Status.LOW_PRECISION) -> Array:
    """``status``, with ``fault`` in place of ``OK`` where that was ``found``."""
    return namespace(status, found).where(found & (status == Status.OK), np.int32(fault), status)
