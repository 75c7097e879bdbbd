"""The parts of a report as plain text, which reports/table.py puts together."""
