"""`pyhookext run`: watches the models of a script that knows nothing of this library."""
