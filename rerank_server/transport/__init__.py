"""Network adapters around the Reranker."""
