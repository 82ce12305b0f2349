"""Neural rankers. One training loop serves all: a method is a loss and a shape of network."""
