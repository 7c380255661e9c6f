"""What the draws say, and whether chains can be believed."""
