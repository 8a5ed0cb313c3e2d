"""Helpers that know nothing of learning: random keys, counters, kernels, digests and signals."""
