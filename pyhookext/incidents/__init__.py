"""Traces a step op by op, to find where a NaN or an infinity was made."""
