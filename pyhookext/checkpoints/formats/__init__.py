"""From a path or a file object to the plain data in it. docs/architecture.md says why."""
