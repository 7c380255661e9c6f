"""Random bits, weights and measures, each a function of a seed and a counter."""
