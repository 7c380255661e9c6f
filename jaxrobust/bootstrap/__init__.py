"""The engine behind every Bayesian bootstrap, and the posteriors of functions that users write."""
