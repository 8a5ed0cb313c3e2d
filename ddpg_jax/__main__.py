"""`python -m ddpg_jax`, which is the `ddpg-jax` command."""

import sys

from ddpg_jax.cli import main

sys.exit(main())
