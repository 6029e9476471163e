"""Adapters for other libraries. Each imports its library, so nothing imports them."""
