"""Transitions, and the replay buffer that stores them."""
