"""The trainer: what runs inside each rank."""
