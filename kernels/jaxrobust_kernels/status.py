"""The outcomes of a solve. ``jaxrobust.Status`` has these codes and more, with advice."""

import enum

PENDING = -1
"""The code of a solve that has not ended."""


class Outcome(enum.IntEnum):
    """How a solve ended."""

    OK = 0
    NOT_CONVERGED = 1
    INVALID_INPUT = 2
    LOW_PRECISION = 3
    OUT_OF_RANGE = 4
    NO_SHAPE = 10
    UNDETERMINED = 11
