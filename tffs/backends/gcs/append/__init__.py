"""Adding to an object, exactly once."""
