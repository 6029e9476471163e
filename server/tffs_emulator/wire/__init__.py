"""Sockets: the only part of the emulator that knows aiohttp."""
