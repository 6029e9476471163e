"""Whole files on the local disk, shared by a user's processes. docs/disk-cache.md has the layout.

A failure of the cache itself is a plain OSError, so callers can tell it from their source's.
"""
