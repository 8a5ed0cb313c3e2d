"""Training many agents at once: `vmap`, cores, devices and memory.

A member is one agent. A `Population` holds the compiled programs for members of one structure, a
`Placement` says where those programs run, and a `Wave` is a batch of members that train together.
"""
