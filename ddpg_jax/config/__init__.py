"""`Config`, which holds a run's hyperparameters and custom parts, and its presets."""
