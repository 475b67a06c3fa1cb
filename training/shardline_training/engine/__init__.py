"""DeepSpeed, behind one class. No other folder imports it."""
