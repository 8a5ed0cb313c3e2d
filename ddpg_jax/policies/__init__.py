"""Using a trained policy: evaluating it, recording a video of it and exporting it."""
