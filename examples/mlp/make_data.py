"""Write data/{train,validation,test}.parquet from Retorta's built-in, model-written sample."""

import json
import subprocess
import sys
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

lines = subprocess.check_output([sys.executable, "-m", "launcher", "data", "--json"]).splitlines()
rows = [{"prompt": row["prompt"], "answer": row["response"]} for row in map(json.loads, lines)]
Path("data").mkdir(exist_ok=True)
for name, part in {"train": rows[:-20], "validation": rows[-20:-10], "test": rows[-10:]}.items():
    pq.write_table(pa.Table.from_pylist(part), f"data/{name}.parquet")
    print(f"data/{name}.parquet: {len(part)} rows")
