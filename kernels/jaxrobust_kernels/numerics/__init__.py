"""Arithmetic that all the solvers share."""
