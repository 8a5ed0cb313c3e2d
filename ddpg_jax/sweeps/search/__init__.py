"""Searching for settings: which trials run, which go on, and what the winner is really worth."""
