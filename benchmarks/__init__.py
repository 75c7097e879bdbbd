"""Speed and memory beside fair baselines. Run with `make bench`."""
