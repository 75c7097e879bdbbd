"""Training runs with a known fault, and runs with none, by which the findings are scored."""
