"""Many agents as compiled programs. Only this knows of `vmap`, cores, devices and memory."""
