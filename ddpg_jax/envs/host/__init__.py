"""Environments that Python steps on the host: Gymnasium, dm_env and TF-Agents styles."""
