"""The protocols, and the values and pure functions that every layer shares."""
