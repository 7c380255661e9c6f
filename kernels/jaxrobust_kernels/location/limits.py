"""A caller's limits on the accuracy and the work of a solve."""

from typing import Any, NamedTuple

import jax.numpy as jnp
from jax.typing import DTypeLike

from jaxrobust_kernels.numerics.arrays import Array, namespace

_LEAST_ROUNDINGS = 8


class Limits(NamedTuple):
    """Each is a scalar, or None for the solver's own, which then adds nothing to its program.

    Attributes:
        tolerance: The error allowed, over the rows' median distance from the answer.
        max_steps: How often the problem may be evaluated.
    """

    tolerance: Any = None
    max_steps: Any = None

    def threshold(self, default: float, least: float, most: float) -> Array | float:
        """A solver's ``default`` threshold, moved to within these multiples of the tolerance."""
        if self.tolerance is None:
            return default
        return namespace(self).clip(default, least * self.tolerance, most * self.tolerance)

    def steps(self, default: int) -> Array | int:
        """``max_steps``, or a solver's ``default``."""
        return default if self.max_steps is None else self.max_steps

    def after(self, num_steps: Array) -> "Limits":
        """What is left for a second solver. It gets one step at least, to tell bad input."""
        if self.max_steps is None:
            return self
        left = self.max_steps - num_steps.max()
        return self._replace(max_steps=namespace(left).maximum(left, 1))


DEFAULT_LIMITS = Limits()


def least_tolerance(dtype: DTypeLike) -> float:
    """The tightest tolerance that a solve in ``dtype`` can meet: just under 1e-6 in float32."""
    return _LEAST_ROUNDINGS * float(jnp.finfo(dtype).eps)
