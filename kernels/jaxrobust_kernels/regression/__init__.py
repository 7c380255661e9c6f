"""Student-t and exponential-power regression on conditioned data.

Shapes are held in coordinates where the light-tailed limit is zero: ``x = 1 / df`` for Student-t,
and ``v = power ** -0.5`` for the exponential-power (EP) law.
"""

from jaxrobust_kernels.regression import densities, gibbs, mixture, nuts, padding, tails
from jaxrobust_kernels.regression.adaptation import schedule
from jaxrobust_kernels.regression.cells import mean_precision
from jaxrobust_kernels.regression.censoring import CensoredRows, log_beyond, precision_beyond
from jaxrobust_kernels.regression.chains import NUM_SUPERCHAINS, SAMPLERS, Draws, run, start
from jaxrobust_kernels.regression.maximum import Profile, maximise
from jaxrobust_kernels.regression.modes import ROOT_BEYOND, LocalMode, Modes, root_weights, search
from jaxrobust_kernels.regression.noise import Noise, Slot, normal
from jaxrobust_kernels.regression.pilot import (
    ScaledRows,
    least_deviations,
    least_squares,
    robust_starts,
)
from jaxrobust_kernels.regression.prior_moves import sparse_changes
from jaxrobust_kernels.regression.priors import CoefPrior, Histograms, Laws, Swaps
from jaxrobust_kernels.regression.propagation import GRID, Approximation, approximate
from jaxrobust_kernels.regression.smoothing import leave_out
from jaxrobust_kernels.regression.state import CHAIN_CLASSES, State, refresh
from jaxrobust_kernels.regression.target import Parameters, Target

__all__ = [
    "CHAIN_CLASSES",
    "GRID",
    "NUM_SUPERCHAINS",
    "ROOT_BEYOND",
    "SAMPLERS",
    "Approximation",
    "CensoredRows",
    "CoefPrior",
    "Draws",
    "Histograms",
    "Laws",
    "LocalMode",
    "Modes",
    "Noise",
    "Parameters",
    "Profile",
    "ScaledRows",
    "Slot",
    "State",
    "Swaps",
    "Target",
    "approximate",
    "densities",
    "gibbs",
    "least_deviations",
    "least_squares",
    "leave_out",
    "log_beyond",
    "maximise",
    "mean_precision",
    "mixture",
    "normal",
    "nuts",
    "padding",
    "precision_beyond",
    "refresh",
    "robust_starts",
    "root_weights",
    "run",
    "schedule",
    "search",
    "sparse_changes",
    "start",
    "tails",
]
