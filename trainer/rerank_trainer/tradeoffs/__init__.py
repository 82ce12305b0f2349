"""Several labels for one ranker: as tasks with their own heads, or in one lambda gradient."""
