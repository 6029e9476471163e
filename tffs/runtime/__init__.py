"""Workers, the memory budget, counters and forks; the read primitive."""
