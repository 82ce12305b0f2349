"""From an index to a working setup: writing a first config, and checking a whole installation."""
