"""Tries a query by hand: each ranker side by side, in the terminal or on a web page."""
