"""LambdaMART in numba, a file per step."""
