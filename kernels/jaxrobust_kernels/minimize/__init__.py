"""Minimise anyone's smooth loss under many sets of weights."""

from jaxrobust_kernels.minimize.posterior import LossJob, Minimum, draw_minimizers

__all__ = ["LossJob", "Minimum", "draw_minimizers"]
