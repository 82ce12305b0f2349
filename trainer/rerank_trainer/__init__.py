"""Learn rankers from judgments and feature files."""
