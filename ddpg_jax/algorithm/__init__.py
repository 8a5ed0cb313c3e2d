"""The learning algorithm: its networks, losses and update, and the policy that it trains."""
