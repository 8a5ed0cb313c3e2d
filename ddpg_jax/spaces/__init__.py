"""What observations and actions are, and how they become flat arrays."""
