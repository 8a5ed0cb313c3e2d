"""What the learner is made of, and the policy that it gives."""
