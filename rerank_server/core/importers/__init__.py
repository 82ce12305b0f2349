"""Readers of other libraries' model files."""
