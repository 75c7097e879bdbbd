"""Pairs of models, sound or with a planted bug, by which `hx.compare` is scored."""
