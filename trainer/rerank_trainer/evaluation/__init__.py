"""Ranking metrics and comparisons."""
