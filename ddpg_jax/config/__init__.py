"""`Config`: its fields, presets and the user's own parts, and how settings are named."""
