"""One agent's life: start, act, store, learn and evaluate."""
