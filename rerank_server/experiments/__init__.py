"""Live experiments: arms, weight policies, and the log of impressions and events."""
