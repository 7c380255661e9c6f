"""Comparisons between groups: their medians, differences and tests."""
