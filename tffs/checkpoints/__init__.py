"""Checkpoints: reading any format by slices, saving, and keeping training steps."""
