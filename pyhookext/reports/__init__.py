"""A monitor's results on the host, and the forms that people read them in."""
