"""Caches. They know nothing of any backend."""
