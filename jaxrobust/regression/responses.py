"""Put other responses into a prepared regression, between the steps of a chain.

The conditioning is an affine map, and the posterior is the same under any such map. So it stays,
and with it the meaning of the chain's state. Only its precision depends on the responses.
"""

import dataclasses
from typing import Any, TypeVar

import jax
import jax.numpy as jnp

from jaxrobust.core import checks, design
from jaxrobust.core.backend import refuse_derivatives
from jaxrobust.core.precision import is_coarse
from jaxrobust.core.rows import take
from jaxrobust.core.status import Status
from jaxrobust.regression.conditioning import LEAST_LOG_SCALE, MOST_LOG_SCALE, REACH, Baseline
from jaxrobust_kernels import programs
from jaxrobust_kernels.numerics.arrays import Array, anywhere, namespace
from jaxrobust_kernels.numerics.linalg import matmul
from jaxrobust_kernels.numerics.reductions import some
from jaxrobust_kernels.regression import State, Target, nuts, padding, refresh

ChainState = TypeVar("ChainState", State, nuts.State)

# A remote response is moved in to REACH, and its predictors are left alone so that all chains can
# share them. That changes nothing while the row's fitted value is below this many scales.
_MOST_FITTED = 1e-6 * REACH


def checked(y: Any, state: Any, target: Target, baseline: Baseline, num_rows: int) -> Array:
    """The responses of the target's rows."""
    if target.half is not None:
        raise ValueError(
            "with_response cannot change rounded responses, because the chain holds their "
            "unrounded values. Prepare the problem without rounding and without sampler=, which "
            "infers it, and draw the unrounded responses in your own step."
        )
    if not isinstance(state, State | nuts.State):
        raise TypeError(
            f"state must come from a sampler's init or step, not be a {type(state).__name__}; "
            "step returns the pair (state, info)."
        )
    if (shape := state.parameters.coef.shape) != (len(target.w),):
        raise ValueError(
            f"state must be one chain of this problem, with coef of shape ({len(target.w)},), not "
            f"{shape}; jax.vmap maps over chains."
        )
    shape = () if y is None else checks.numbers("y", y).shape
    if shape not in [(num_rows,), (num_rows, 1)]:
        raise ValueError(
            f"y must have shape ({num_rows},), as when the problem was prepared, not {shape}; "
            "jax.vmap maps over chains."
        )
    y = refuse_derivatives("A regression's posterior", design.response(y, baseline.where))
    return y if baseline.positions is None else take(y, baseline.positions)


def replace(
    y: Array, state: ChainState, target: Target, baseline: Baseline, status: Array
) -> tuple[Target, ChainState, Array]:
    """The target, the state and the status with the responses ``y``."""
    in_jax = namespace(y, baseline.fitted) is jnp
    y, excess = _conditioned(y, baseline.fitted, baseline.scales, target.num_present, target.law)
    arrays = {"w": target.w if baseline.w is None else baseline.w, "y": y, "excess": excess}
    fields: dict[str, Any] = {
        name: a.astype(target.y.dtype, copy=False) for name, a in arrays.items()
    }
    target = dataclasses.replace(target, **fields)
    state, status = _resume(state, target, baseline.offset if in_jax else 0.0, status)
    return target, state, status


@anywhere("law")
def _conditioned(
    y: Array, fitted: Array, scales: Array, num_present: Array | None, law: str
) -> tuple[Array, Array]:
    """A target's ``y``, which is NaN where the response is not finite, and its ``excess``."""
    xp = namespace(y, fitted)
    residuals = padding.kept(y - fitted, num_present)
    excess = xp.zeros((), residuals.dtype)
    if law == "t":
        excess = xp.log(xp.maximum(xp.abs(residuals) / (REACH * scales), 1)).sum()
    clipped = xp.clip(residuals / scales, -REACH, REACH)
    return xp.where(xp.isfinite(residuals), clipped, xp.nan), excess


@programs.jit()
def _resume(
    state: ChainState, target: Target, offset: Array | float, status: Array
) -> tuple[ChainState, Array]:
    """The state at a new target, and its status. ``offset`` is that of responses in JAX's float."""
    coef, _, log_scale, _ = state.parameters
    fitted = matmul(coef, target.w)
    remote = (jnp.abs(target.y) >= REACH) | ~(jnp.abs(fitted) < REACH)
    # Only a t law sets remote rows aside, and only while the chain stays far from them.
    aside = (jnp.abs(fitted) < _MOST_FITTED) & (log_scale < MOST_LOG_SCALE) & (target.law == "t")
    size = jnp.asarray(offset, coef.dtype) + jnp.abs(coef).max()
    spoilt = jnp.isnan(log_scale) & (status != Status.OUT_OF_RANGE)
    faults = {  # Each outranks those before it.
        Status.LOW_PRECISION: is_coarse(size, jnp.exp(log_scale) / target.num_rows**0.5),
        Status.COLLAPSED: log_scale < LEAST_LOG_SCALE,
        Status.OUT_OF_RANGE: some(remote & ~aside),
        Status.INVALID_INPUT: some(jnp.isnan(target.y)) | ~jnp.isfinite(target.excess) | spoilt,
    }
    earlier, status = status, jnp.int32(Status.OK)
    for fault, found in faults.items():
        status = jnp.where(found | (earlier == fault), fault, status)
    lost = (status == Status.INVALID_INPUT) | (status == Status.OUT_OF_RANGE)
    if isinstance(state, nuts.State):
        state = nuts.refresh(state, target)
    else:
        state = refresh(state, target, target.y - fitted)

    def spoil(a: Array) -> Array:
        return jnp.where(lost, jnp.nan, a) if jnp.issubdtype(a.dtype, jnp.floating) else a

    return jax.tree.map(spoil, state), status.astype("int32")
