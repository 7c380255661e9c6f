"""Solvers for weighted lp-medians and geometric quantiles.

Except in ``weiszfeld.py`` and for a ``Table``, data are laid out as ``(k, n)``, so that sums over
rows run along memory, and are expected to be conditioned: centred on a robust centre, with a spread
of about one.
"""

from jaxrobust_kernels.location import span, span_steps
from jaxrobust_kernels.location.affine import Mapped, choose_subset, map_to_shape, map_to_subset
from jaxrobust_kernels.location.affine_map import AffineMap
from jaxrobust_kernels.location.blocks import Table
from jaxrobust_kernels.location.estimate import Estimate, estimate_quantiles
from jaxrobust_kernels.location.limits import DEFAULT_LIMITS, Limits, least_tolerance
from jaxrobust_kernels.location.measures import AtomMap, Directions, QuantileJob
from jaxrobust_kernels.location.newton import NO_ROW
from jaxrobust_kernels.location.posterior import draw_quantiles
from jaxrobust_kernels.location.ranks import Points, RankJob, draw_ranks, estimate_ranks
from jaxrobust_kernels.location.sandwich import sandwich_errors
from jaxrobust_kernels.location.secant import tolerance as usual_tolerance
from jaxrobust_kernels.location.solve import Result
from jaxrobust_kernels.location.tyler import draw_hr_medians, estimate_hr_median
from jaxrobust_kernels.location.weiszfeld import attempt_quantiles

__all__ = [
    "DEFAULT_LIMITS",
    "NO_ROW",
    "AffineMap",
    "AtomMap",
    "Directions",
    "Estimate",
    "Limits",
    "Mapped",
    "Points",
    "QuantileJob",
    "RankJob",
    "Result",
    "Table",
    "attempt_quantiles",
    "choose_subset",
    "draw_hr_medians",
    "draw_quantiles",
    "draw_ranks",
    "estimate_hr_median",
    "estimate_quantiles",
    "estimate_ranks",
    "least_tolerance",
    "map_to_shape",
    "map_to_subset",
    "sandwich_errors",
    "span",
    "span_steps",
    "usual_tolerance",
]
