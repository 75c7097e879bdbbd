"""`hx.collect` and `hx.open_store`: the activations of a data set, on disk."""
