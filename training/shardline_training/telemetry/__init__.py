"""What a run records about itself."""
