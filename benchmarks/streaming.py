"""The peak memory of a whole `fedsim run` on data that stays on disk. Exits 1 if a limit is passed.

python benchmarks/streaming.py [PART ...]     (default: all but `folder-large`)
"""

import io
import json
import multiprocessing
import os
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

LIMIT_GB, MOST_GROWTH = 1.5, 1.2
FEDSIM = [sys.executable, "-m", "fedsim"]
SIDE, DISTINCT, CLASSES = 224, 2000, 4
CNN = {"name": "cnn", "channels": [4, 8], "dense": [16]}
SCENARIO = {
    "data": {"source": "data", "test": 0.1},
    "partition": {"clients": 20},
    "clients_per_round": 2,
    "rounds": 2,
    "train": {"batch_size": 32, "steps": 10},
    "evaluate": {"every": 2},
}


def jpegs() -> Iterator[bytes]:
    """Smooth random colours with some grain, at about 20 kB each. Image n is of class n mod 4, and tinted by it."""
    import numpy as np
    from PIL import Image

    rng = np.random.default_rng(0)
    for number in range(DISTINCT):
        coarse = Image.fromarray(rng.integers(0, 160, (14, 14, 3), np.uint8)).resize((SIDE, SIDE))
        pixels = np.asarray(coarse) + rng.integers(0, 30, (SIDE, SIDE, 1), np.uint8) + np.uint8(20 * (number % CLASSES))
        Image.fromarray(pixels).save(file := io.BytesIO(), "jpeg", quality=85)
        yield file.getvalue()


def write_folder(path: Path, rows: int) -> None:
    """Beyond the first 2,000 the files are hard links."""
    for label in range(CLASSES):
        (path / str(label)).mkdir(parents=True)
    for number, content in enumerate(jpegs()):
        (first := path / f"{number % CLASSES}/{number}.jpg").write_bytes(content)
        for other in range(number + DISTINCT, rows, DISTINCT):
            os.link(first, first.with_stem(str(other)))


def image_table(rows: int) -> Any:
    import pyarrow as pa

    cells = [{"bytes": content, "path": None} for content in jpegs()]
    kind = pa.struct({"bytes": pa.binary(), "path": pa.string()})
    block = pa.table({"image": pa.array(cells, kind), "label": [row % CLASSES for row in range(DISTINCT)]})
    return pa.concat_tables([block] * (rows // DISTINCT))


def write_parquet(path: Path, rows: int) -> None:
    """Two files of one row group each."""
    from pyarrow import parquet

    path.mkdir()
    for number in range(2):
        half = image_table(rows).slice(number * rows // 2, rows // 2)
        parquet.write_table(half, path / f"train-{number:05}-of-00002.parquet", row_group_size=rows)


def write_hugging_face(path: Path, rows: int) -> None:
    import datasets

    datasets.disable_progress_bars()
    datasets.Dataset(image_table(rows)).cast_column("image", datasets.Image()).save_to_disk(path)


def write_vectors(path: Path, rows: int) -> None:
    """768 numbers in a list column, in one row group."""
    import numpy as np
    import pyarrow as pa
    from pyarrow import parquet

    x = np.random.default_rng(0).standard_normal((rows, 768), np.float32)
    vectors = pa.ListArray.from_arrays(np.arange(rows + 1) * 768, x.ravel())
    path.mkdir()
    parquet.write_table(pa.table({"embedding": vectors, "label": x[:, 0] > 0}), path / "a.parquet", row_group_size=rows)


def write_table(path: Path, rows: int) -> None:
    """40 columns of float64."""
    import numpy as np
    import pandas as pd

    table = pd.DataFrame(np.random.default_rng(0).normal(size=(rows, 40))).add_prefix("x")
    path.mkdir()
    table.assign(label=table["x0"] > 0).to_parquet(path / "a.parquet")


def write_texts(path: Path, rows: int) -> None:
    """Twelve words of 20,000."""
    import numpy as np

    words = np.random.default_rng(0).zipf(1.3, (rows, 12)) % 20_000
    lines = (f"{' '.join(map('w{}'.format, row))},{row[0] % 2}\n" for row in words.tolist())
    path.mkdir()
    (path / "a.csv").write_text("text,label\n" + "".join(lines))


class Part(NamedTuple):
    write: Callable[[Path, int], None]
    sizes: tuple[int, ...]
    model: Any = CNN
    new_rows: str | None = ""
    """What is predicted, inside the data's folder."""


PARTS = {
    "folder": Part(write_folder, (2_000, 20_000)),
    "folder-large": Part(write_folder, (20_000, 200_000), new_rows=None),
    "parquet": Part(write_parquet, (2_000, 20_000)),
    "hugging-face": Part(write_hugging_face, (2_000, 20_000)),
    "vectors": Part(write_vectors, (400_000,), "mlp"),
    "table": Part(write_table, (1_000_000,), "mlp", "a.parquet"),
    "texts": Part(write_texts, (200_000,), "mlp", "a.csv"),
}


def peak_gb(*arguments: object) -> float:
    process = subprocess.Popen([*FEDSIM, *map(str, arguments)], stdout=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    assert status == 0
    return usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024) / 1e9


def measure(part: Part, rows: int) -> tuple[float, float | None]:
    """The peaks of a run with its report, and of predicting all the rows."""
    with tempfile.TemporaryDirectory() as folder:
        data, run, scenario = Path(folder, "data"), Path(folder, "run"), Path(folder, "study.yaml")
        # A child's peak starts from its parent's, so this process must stay small.
        writer = multiprocessing.Process(target=part.write, args=(data, rows))
        writer.start()
        writer.join()
        scenario.write_text(json.dumps(SCENARIO | {"model": part.model}))
        trained = peak_gb("run", scenario, "--out", run)
        return trained, None if part.new_rows is None else peak_gb("predict", run, data / part.new_rows)


def main() -> None:
    lines, is_over = ["| Part | Rows | `run`, GB | `predict`, GB |", "|---|---|---|---|"], False
    for name in sys.argv[1:] or [name for name in PARTS if name != "folder-large"]:
        peaks = {rows: measure(PARTS[name], rows) for rows in PARTS[name].sizes}
        for rows, (run, predict) in peaks.items():
            lines.append(f"| `{name}` | {rows:,} | {run:.2f} | {f'{predict:.2f}' if predict else ''} |")
        is_over |= peaks[max(peaks)][0] > min(LIMIT_GB, MOST_GROWTH * peaks[min(peaks)][0])
    print("\n".join(lines))
    sys.exit(is_over)


if __name__ == "__main__":
    main()
