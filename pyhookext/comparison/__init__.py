"""`compare`: where two models part, and whether it is only rounding."""
