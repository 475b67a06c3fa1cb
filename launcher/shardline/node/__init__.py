"""The agent that runs on each node: it starts the ranks, watches them and restarts them."""
