"""Element types, tensors, frameworks, and where a tensor comes from or lands."""
