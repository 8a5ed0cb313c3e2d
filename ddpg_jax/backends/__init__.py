"""Helpers that know nothing of learning: programs, matmuls, loops, keys and signals."""
