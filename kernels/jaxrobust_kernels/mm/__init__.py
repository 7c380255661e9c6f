"""MM regression (Yohai 1987): a fit that up to half of the rows cannot carry away."""

from jaxrobust_kernels.mm import bisquare, censored
from jaxrobust_kernels.mm.carried import Gaussian, is_carried, is_contested, may_be_carried
from jaxrobust_kernels.mm.distances import robust_distances
from jaxrobust_kernels.mm.draws import Job, draw_fits
from jaxrobust_kernels.mm.estimate import (
    Estimate,
    central_solution,
    descend,
    estimate,
    m_step,
    root_weights,
    rough_s_estimate,
)
from jaxrobust_kernels.mm.local_scales import local_scales

__all__ = [
    "Estimate",
    "Gaussian",
    "Job",
    "bisquare",
    "censored",
    "central_solution",
    "descend",
    "draw_fits",
    "estimate",
    "is_carried",
    "is_contested",
    "local_scales",
    "m_step",
    "may_be_carried",
    "robust_distances",
    "root_weights",
    "rough_s_estimate",
]
