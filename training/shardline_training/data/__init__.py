"""Samples to tensors on the device."""
