"""A throwaway OpenSearch node with the plugin, for the demo and the tests."""
