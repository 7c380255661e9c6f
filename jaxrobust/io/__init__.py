"""Tables in, and saved posteriors in and out."""
