"""Rerank search results, in process or over gRPC."""
