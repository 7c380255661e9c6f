"""What a regression says about new rows and about its predictors."""
