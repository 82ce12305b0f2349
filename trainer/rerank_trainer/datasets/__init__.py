"""Feature matrices grouped by query: logging, reading, writing and splitting them."""
