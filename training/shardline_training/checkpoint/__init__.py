"""Saving and restoring tensors by name and offset."""
