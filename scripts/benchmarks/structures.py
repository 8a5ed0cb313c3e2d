"""Times a cold sweep of eight structures, which is nearly all compiling: `python structures.py`.

CPU time over wall time says how many cores the compiles kept busy.
"""

import hashlib
import resource
import time

import jax
import numpy as np
from timing import ENV, header, row

import ddpg_jax as dj
from ddpg_jax.backends.devices import cores

WIDTHS = range(16, 80, 8)

if __name__ == "__main__":
    jax.config.update("jax_enable_compilation_cache", False)
    wall, cpu, own = time.perf_counter(), time.process_time(), time.thread_time()
    runs = dj.sweep(ENV, {"steps": 2000}, {"hidden": [(x, x) for x in WIDTHS]}, quiet=True)
    seconds = {
        "Wall": time.perf_counter() - wall,
        "Compiling": runs.cost.compile_seconds,
        "CPU": time.process_time() - cpu,
        "CPU of the calling thread": time.thread_time() - own,
    }
    weights = jax.tree.leaves([runs.policy(member) for member in runs.members.member])
    digest = hashlib.sha256(b"".join(np.asarray(x).tobytes() for x in weights)).hexdigest()[:8]
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
    header("Cores", *(f"{name}, s" for name in seconds), "Peak memory, MiB", "Policies' digest")
    row(cores(), *seconds.values(), peak, digest)
