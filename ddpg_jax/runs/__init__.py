"""The description of a sweep (its axes, ranges and search method) and its storage on disk."""
