"""A whole run on disk: the folder, its segments, and reading them as one record."""
