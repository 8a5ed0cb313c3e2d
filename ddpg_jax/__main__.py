import sys

from ddpg_jax.cli import main

sys.exit(main())
