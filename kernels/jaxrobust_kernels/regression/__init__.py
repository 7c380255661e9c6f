"""Student-t and exponential-power regression on conditioned data.

Shapes are held in coordinates where the light-tailed limit is zero: ``x = 1 / df`` for Student-t,
and ``v = power ** -0.5`` for the exponential-power (EP) law.
"""

from jaxrobust_kernels.regression import densities, gibbs, mixture, nuts, padding, tails
from jaxrobust_kernels.regression.adaptation import schedule
from jaxrobust_kernels.regression.cells import mean_precision
from jaxrobust_kernels.regression.chains import NUM_SUPERCHAINS, SAMPLERS, Draws, run, start
from jaxrobust_kernels.regression.maximum import Profile, maximise
from jaxrobust_kernels.regression.modes import LocalMode, Modes, root_weights, search
from jaxrobust_kernels.regression.noise import Noise, Slot, normal
from jaxrobust_kernels.regression.pilot import (
    ScaledRows,
    least_squares,
    robust_starts,
)
from jaxrobust_kernels.regression.smoothing import leave_out
from jaxrobust_kernels.regression.state import CHAIN_CLASSES, State, refresh
from jaxrobust_kernels.regression.target import Parameters, Target

__all__ = [
    "CHAIN_CLASSES",
    "NUM_SUPERCHAINS",
    "SAMPLERS",
    "Draws",
    "LocalMode",
    "Modes",
    "Noise",
    "Parameters",
    "Profile",
    "ScaledRows",
    "Slot",
    "State",
    "Target",
    "densities",
    "gibbs",
    "least_squares",
    "leave_out",
    "maximise",
    "mean_precision",
    "mixture",
    "normal",
    "nuts",
    "padding",
    "refresh",
    "robust_starts",
    "root_weights",
    "run",
    "schedule",
    "search",
    "start",
    "tails",
]
