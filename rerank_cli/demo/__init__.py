"""`rerank demo`: the whole job on a local OpenSearch."""
