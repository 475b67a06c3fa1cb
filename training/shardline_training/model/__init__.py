"""The model and its loss: building, initial weights, the tuned path and export."""
