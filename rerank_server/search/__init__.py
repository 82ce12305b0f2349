"""Reranked searches without the plugin."""
