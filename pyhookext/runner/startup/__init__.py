"""Goes on the script's `PYTHONPATH` while Python starts, so it holds nothing else."""
