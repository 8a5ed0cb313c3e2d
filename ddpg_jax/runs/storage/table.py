"""`results.parquet`. A member counts as finished once its rows are in this file."""

import json
from pathlib import Path

from ddpg_jax.runs.storage import files
from ddpg_jax.runs.storage.results import Cost, Results

NAME = "results.parquet"
_KEY = b"ddpg_jax"


def write(folder: Path, results: Results) -> None:
    """Replaces a folder's table of results, atomically."""
    import pyarrow as pa  # Slow to import.
    import pyarrow.parquet as pq

    header = json.dumps({"format_version": files.VERSION, "cost": results.cost._asdict()})
    table, sink = pa.table(results.table, metadata={_KEY: header}), pa.BufferOutputStream()
    pq.write_table(table, sink, use_dictionary=["leg", "step"], write_page_checksum=True)
    files.write(folder / NAME, memoryview(sink.getvalue()))


def read(folder: Path) -> Results:
    """Reads a folder's table of results, which is empty if no member has finished."""
    import pyarrow as pa
    import pyarrow.parquet as pq

    if not (path := folder / NAME).exists():
        return Results()
    with files.reading(path):
        source = pa.BufferReader(path.read_bytes())
        table = pq.ParquetFile(source, page_checksum_verification=True).read(use_threads=False)
        header = json.loads(table.schema.metadata[_KEY])
        files.check_version(path, header["format_version"])
        names = dict.fromkeys([*table.column_names, *Results().table])
        return Results({name: table[name].to_numpy() for name in names}, Cost(**header["cost"]))
