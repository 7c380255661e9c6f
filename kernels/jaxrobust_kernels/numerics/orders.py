"""The orders of norms, which are static numbers. This imports no JAX."""

import math


def dual_order(p: float) -> float:
    """The q for which 1/p + 1/q = 1."""
    return math.inf if p == 1 else 1.0 if p == math.inf else p / (p - 1)
