"""`hx.watch`: running statistics for every site of a model."""
