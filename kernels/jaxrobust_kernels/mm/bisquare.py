"""Tukey's bisquare loss, scaled to a maximum of one. Residuals ``u`` are in scales."""

from jaxrobust_kernels.numerics.arrays import Array

S_TUNING = 1.54764
"""The scale then breaks down at one half, and is the standard deviation of normal errors."""

M_TUNING = 4.685061
"""The fit is then 95% efficient for normal errors. A row beyond it is rejected."""

OUTLYING = 2.5
"""Rousseeuw and van Zomeren's bound on a regular residual."""


def _room(u: Array, tuning: float) -> Array:
    return 1 - (u / tuning).clip(-1, 1) ** 2


def loss(u: Array, tuning: float = M_TUNING) -> Array:
    """Rho."""
    room = _room(u, tuning)
    return 1 - room * room * room


def weight(u: Array, tuning: float = M_TUNING) -> Array:
    """The slope of rho over ``u``, scaled to one at zero."""
    return _room(u, tuning) ** 2


def curvature(u: Array) -> Array:
    """The second derivative of the M-step's rho, scaled to one at zero."""
    room = _room(u, M_TUNING)
    return room * (5 * room - 4)


def scale_terms(u: Array) -> tuple[Array, Array]:
    """The loss of the scale's equation, and how fast it falls with the log of the scale."""
    room = _room(u, S_TUNING)
    square = room * room
    return 1 - square * room, 6 * (1 - room) * square
