"""MM regression (Yohai 1987): a fit that up to half of the rows cannot carry away."""

from jaxrobust_kernels.mm import bisquare, censored
from jaxrobust_kernels.mm.carried import Gaussian, is_carried, may_be_carried
from jaxrobust_kernels.mm.distances import robust_distances
from jaxrobust_kernels.mm.draws import MAX_LEVERAGE, Job, draw_fits, second_variates
from jaxrobust_kernels.mm.estimate import (
    Estimate,
    descend,
    estimate,
    m_step,
    root_weights,
    rough_s_estimate,
)
from jaxrobust_kernels.mm.local_scales import local_scales
from jaxrobust_kernels.mm.second import may_have_second, second_solution

__all__ = [
    "MAX_LEVERAGE",
    "Estimate",
    "Gaussian",
    "Job",
    "bisquare",
    "censored",
    "descend",
    "draw_fits",
    "estimate",
    "is_carried",
    "local_scales",
    "m_step",
    "may_be_carried",
    "may_have_second",
    "robust_distances",
    "root_weights",
    "rough_s_estimate",
    "second_solution",
    "second_variates",
]
