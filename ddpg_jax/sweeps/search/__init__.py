"""Hyperparameter search: choosing trials, stopping poor ones, and confirming the winner."""
