"""One module per verb. Heavy imports stay inside the functions."""
