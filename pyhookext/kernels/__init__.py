"""The ops: native, and the same in plain torch."""
