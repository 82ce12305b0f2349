"""Work spread over a Ray cluster. Nothing outside this package imports Ray."""
