"""What an experiment's log shows, and rehearsals of one with simulated users."""
