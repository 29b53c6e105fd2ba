"""Accuracy and upload with each kind of compression, on `scenarios/mcmahan.yaml`. It needs MNIST.

python benchmarks/compression.py [--seeds 0 1 2] [--rounds 100]
"""

import argparse
import tempfile
import time

import numpy as np

import fedsim

ARMS = {
    "none": None,
    "top-k at 5%": {"name": "top-k", "share": 0.05},
    "top-k at 5%, no feedback": {"name": "top-k", "share": 0.05, "feedback": False},
    "quantize to 2 bits": {"name": "quantize", "bits": 2},
}


def measure(compression: dict[str, object] | None, seed: int, rounds: int) -> tuple[float, int, float]:
    """The final accuracy, the bytes sent up, and the processor's seconds."""
    started = time.process_time()
    with tempfile.TemporaryDirectory() as folder:
        overrides = {"compression": compression, "seed": seed, "rounds": rounds, "evaluate.every": 0}
        run = fedsim.run(
            "mcmahan", folder, overrides=overrides | {"runtime.workers": 1, "runtime.threads": 1}, report=False
        )
        return run.metrics["accuracy"], int(run.history["bytes_up"].sum()), time.process_time() - started


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--seeds", nargs="+", type=int, default=[0, 1, 2])
    parser.add_argument("--rounds", type=int, default=100)
    options = parser.parse_args()
    print("| Compression | Accuracy, by seed | MB sent up | Times fewer | CPU seconds |\n|---|---|---|---|---|")
    whole = None
    for name, compression in ARMS.items():
        accuracies, sent, seconds = zip(
            *(measure(compression, seed, options.rounds) for seed in options.seeds), strict=True
        )
        whole = whole or sent[0]
        shown = ", ".join(f"{100 * accuracy:.2f}" for accuracy in accuracies)
        print(
            f"| {name} | {shown} | {sent[0] / 1e6:.1f} | {whole / sent[0]:.1f} | {np.median(seconds):.0f} |", flush=True
        )


if __name__ == "__main__":
    main()
