"""Talks to OpenSearch: logs features and deploys the pipeline."""
