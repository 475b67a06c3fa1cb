"""What a run will need and cost, worked out with no GPU and no torch."""
