"""What is made of draws: summaries, convergence, regions and comparisons."""
