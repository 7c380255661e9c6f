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
from jaxrobust.core.status import Status, flagged
from jaxrobust.regression.conditioning import LEAST_LOG_SCALE, MOST_LOG_SCALE, REACH, Baseline
from jaxrobust_kernels import programs
from jaxrobust_kernels.numerics.arrays import Array, anywhere, namespace
from jaxrobust_kernels.numerics.linalg import matmul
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
    if y is not None and (shape := checks.numbers("y", y).shape) not in [
        (num_rows,),
        (num_rows, 1),
    ]:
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
    rounded = namespace(y, baseline.fitted) is jnp
    y, excess = _conditioned(y, baseline.fitted, baseline.scales, target.num_present)
    arrays = {"w": target.w if baseline.w is None else baseline.w, "y": y, "excess": excess}
    fields: dict[str, Any] = {
        name: a.astype(target.y.dtype, copy=False) for name, a in arrays.items()
    }
    target = dataclasses.replace(target, **fields)
    state, status = _resume(state, target, baseline.offset if rounded else 0.0, status)
    return target, state, status


@anywhere()
def _conditioned(
    y: Array, fitted: Array, scales: Array, num_present: Array | None
) -> tuple[Array, Array]:
    """A target's ``y`` and ``excess``. The second is not finite unless the responses are."""
    xp = namespace(y, fitted)
    residuals = padding.kept(y - fitted, num_present)
    excess = xp.log(xp.maximum(xp.abs(residuals) / (REACH * scales), 1)).sum()
    return xp.clip(residuals / scales, -REACH, REACH), excess


@programs.jit()
def _resume(
    state: ChainState, target: Target, offset: Array | float, status: Array
) -> tuple[ChainState, Array]:
    """The state at a new target, and its status. ``offset`` is that of responses in JAX's float."""
    coef, _, log_scale, _ = state.parameters
    fitted = matmul(coef, target.w)
    remote = jnp.abs(target.y) >= REACH
    # Only a t law sets remote rows aside, and no row can be fitted from that far away.
    reached = (jnp.abs(fitted) > _MOST_FITTED) | (log_scale > MOST_LOG_SCALE) | (target.law != "t")
    invalid = ~jnp.isfinite(target.excess + log_scale + target.y.sum())
    status = jnp.where(invalid & jnp.isfinite(log_scale), Status.INVALID_INPUT, status)
    status = flagged(status, (remote & reached).any(), Status.OUT_OF_RANGE)
    status = flagged(status, invalid, Status.INVALID_INPUT)
    lost = (status == Status.INVALID_INPUT) | (status == Status.OUT_OF_RANGE)
    status = flagged(status, log_scale < LEAST_LOG_SCALE, Status.COLLAPSED)
    size = jnp.asarray(offset, coef.dtype) + jnp.abs(coef).max()
    status = flagged(status, is_coarse(size, jnp.exp(log_scale) / target.num_rows**0.5))
    if isinstance(state, nuts.State):
        state = nuts.refresh(state, target)
    else:
        state = refresh(state, target, target.y - fitted)

    def spoil(a: Array) -> Array:
        return jnp.where(lost, jnp.nan, a) if jnp.issubdtype(a.dtype, jnp.floating) else a

    return jax.tree.map(spoil, state), status.astype("int32")
