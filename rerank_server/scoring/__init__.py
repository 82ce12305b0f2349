"""Scorers: each kind of thing that can give a request's candidates their scores."""
