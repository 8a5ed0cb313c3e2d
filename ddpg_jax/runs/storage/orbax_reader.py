"""Reading a part of a checkpoint of format 1 or 2, which is an Orbax checkpoint."""

import functools
import logging
import threading
import zlib
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import jax
import numpy as np

# Orbax numbers its operations in a global counter.
_lock = threading.Lock()


def read(path: Path, index: dict[str, Any], rows: Sequence[int]) -> dict[str, np.ndarray]:
    """Returns these members' rows of each array that `index` lists, checksums verified."""
    with _lock:
        # Finding no log handler, Orbax would install one, and print each error that it raises.
        logging.root.addHandler(silent := logging.NullHandler())
        try:
            tree = _checkpointer().restore(path)
        finally:
            logging.root.removeHandler(silent)
    arrays = {}
    for i, (name, entry) in enumerate(index.items()):
        # Orbax cannot hold an empty array.
        array = tree[str(i)] if all(entry["shape"]) else np.zeros(entry["shape"], entry["dtype"])
        if zlib.crc32(array.ravel().view(np.uint8).data) != entry["crc32"]:
            raise ValueError(f"{name} fails its checksum")
        arrays[name] = array[rows]
    return arrays


@functools.cache
def _checkpointer() -> Any:
    import orbax.checkpoint as ocp  # Slow to import.

    # Each process reads its own waves, where Orbax would wait for all to read one.
    process = jax.process_index()
    alone = {"multiprocessing_options": ocp.options.MultiprocessingOptions(process, {process})}
    return ocp.Checkpointer(ocp.PyTreeCheckpointHandler(**alone), **alone)
