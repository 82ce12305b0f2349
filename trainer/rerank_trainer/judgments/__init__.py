"""Read, merge and write judgment lists."""
