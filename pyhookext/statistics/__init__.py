"""The statistics of a tensor, as users read them."""
