"""The run folder, which holds all of a run's state."""
