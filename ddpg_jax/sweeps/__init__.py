"""The host loop of a sweep: what is left to do, training it, and recording it."""
