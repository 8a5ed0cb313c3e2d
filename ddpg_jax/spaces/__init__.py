"""Specs of observations and actions, and their conversion to and from flat vectors."""
