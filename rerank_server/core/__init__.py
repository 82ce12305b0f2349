"""Requests, features, forests and the model folder: what training and serving share."""
