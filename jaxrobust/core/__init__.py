"""What every method shares: checks, results, and where data are worked on."""
