"""Minimise anyone's smooth loss under many sets of weights."""
