"""Which members a sweep has: its axes, ranges and method of search."""
