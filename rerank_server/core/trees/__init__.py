"""Forests of decision trees, and the vector scorer."""
