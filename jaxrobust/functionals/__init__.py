"""Posteriors of functions that users write."""
