"""What can be done with a trained policy: play it, film it and export it."""
