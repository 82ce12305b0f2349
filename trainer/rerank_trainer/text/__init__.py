"""Exports, fine-tunes and distils text models. Most of it needs the `text` extra."""
