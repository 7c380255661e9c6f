"""Solvers for weighted lp-medians and geometric quantiles.

Data are laid out as ``(k, n)`` here, so that sums over rows run along memory, and are
expected to be conditioned: centred on a robust centre, with a spread of about one.
"""
