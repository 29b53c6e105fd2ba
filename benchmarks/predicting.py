"""The peak memory of `fedsim predict` as the rows grow. Exits 1 if it passes 1.5 GB.

python benchmarks/predicting.py [csv | csv.gz | jsonl | parquet]
"""

import multiprocessing
import os
import subprocess
import sys
import tempfile
from pathlib import Path

LIMIT_GB = 1.5
FEDSIM = [sys.executable, "-m", "fedsim"]


def write_rows(path: Path, rows: int) -> None:
    """The table of the loading benchmark, with an id."""
    import pandas as pd
    from loading import write_table

    write_table(plain := path.with_name("plain.csv"), rows)
    table = pd.read_csv(plain).assign(patient_id=[f"P{number:08}" for number in range(rows)])
    if path.suffix == ".parquet":
        table.to_parquet(path)
    elif path.suffix == ".jsonl":
        table.to_json(path, orient="records", lines=True)
    else:
        table.to_csv(path, index=False)


def write_apart(path: Path, rows: int) -> None:
    """A child's peak starts from its parent's, so this process must stay small."""
    writer = multiprocessing.Process(target=write_rows, args=(path, rows))
    writer.start()
    writer.join()


def peak_gb(run: Path, data: Path, rows: int) -> float:
    process = subprocess.Popen([*FEDSIM, "predict", run, data], stdout=subprocess.PIPE)
    assert process.stdout and sum(1 for _ in process.stdout) == rows + 1
    return os.wait4(process.pid, 0)[2].ru_maxrss * (1 if sys.platform == "darwin" else 1024) / 1e9


def main() -> None:
    peaks = {}
    with tempfile.TemporaryDirectory() as folder:
        data, run = Path(folder, f"rows.{sys.argv[1] if sys.argv[1:] else 'csv'}"), Path(folder, "run")
        write_apart(data, 5000)
        (scenario := Path(folder, "study.yaml")).write_text(f"data: {data.name}\nrounds: 1\n")
        subprocess.run([*FEDSIM, "run", scenario, "--out", run, "--no-report"], check=True, capture_output=True)
        for rows in (100_000, 1_000_000, 3_000_000):
            write_apart(data, rows)
            peaks[rows] = peak_gb(run, data, rows)
    print("| Rows | Peak memory, GB |\n|---|---|")
    for rows, peak in peaks.items():
        print(f"| {rows:,} | {peak:.2f} |")
    sys.exit(max(peaks.values()) > LIMIT_GB)


if __name__ == "__main__":
    main()
