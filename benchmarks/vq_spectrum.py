"""The codebook penalty beside its baselines: python benchmarks/vq_spectrum.py FOLDER

MNIST and CIFAR-10 come from FEDSIM_DATA. Finished runs in FOLDER are not repeated. It draws FOLDER/spectra.png.
"""

import sys
from pathlib import Path

import pandas as pd
from matplotlib.figure import Figure

import fedsim
from fedsim.scenario.document import read_document

SCENARIO = "papers/vq-spectrum"
ARMS = read_document(SCENARIO).values["compare"]["arms"]
FIGURES = ["effective_rank", "directions_99", "usage", "psnr", "validation_psnr"]


def run(folder, name, overrides):
    out = Path(folder, name.replace(" ", "-").replace(",", ""))
    if not (out / "summary.json").exists() or fedsim.load(out).status != "finished":
        fedsim.run(SCENARIO, out, resume=out.exists(), overrides={"evaluate.every": 0} | overrides, report=False)
    finished = fedsim.load(out)
    print(f"{name:32}", *(f"{figure} {finished.metrics.get(figure, 0):.3f}" for figure in FIGURES), flush=True)
    return finished


def draw(runs, path):
    axes = Figure(figsize=(6, 3.6), layout="constrained").subplots()
    for name, finished in runs.items():
        table = pd.read_csv(finished.path / "autoencoder" / "spectrum.csv")
        own = table[table["vectors"] == table["vectors"][0]]
        axes.semilogy(own["direction"], own["singular_value"] / own["singular_value"][0], label=name)
    axes.set(xlabel="direction", ylabel="singular value, as a share of the largest")
    axes.figure.legend(loc="outside right upper", frameon=False)
    axes.figure.savefig(path, dpi=110)


def main(folder):
    runs = {name: run(folder, name, changes) for name, changes in ARMS.items()}
    draw(runs, Path(folder, "spectra.png"))
    enough = 1.3 * runs["simvq"].metrics["effective_rank"]
    raising = [name for name in ARMS if name.startswith("penalty") and runs[name].metrics["effective_rank"] >= enough]
    best = max(raising, key=lambda name: runs[name].metrics["validation_psnr"])
    print("Of those that raise the rank 1.3-fold, the best on validation rows:", best)
    repeats = {f"seed {seed}": {"seed": seed} for seed in (1, 2)} | {
        name: {"data": name} for name in ("cifar10", "mnist")
    }
    for repeat, changes in repeats.items():
        for name in ("simvq", best):
            run(folder, f"{repeat}, {name}", ARMS[name] | changes)
    run(folder, "cifar10, penalty 1e-5", ARMS["penalty 1e-5"] | {"data": "cifar10"})
    federated = ARMS[best] | {"data": "cifar10", "partition.clients": 3, "train.steps": 17, "evaluate.every": 1}
    for name, changes in {"iid": {}, "skewed": {"partition.name": "dirichlet", "partition.alpha": 0.1}}.items():
        ranks = run(folder, f"3 clients, {name}", federated | changes).history["effective_rank"]
        print("  effective rank by round:", ranks.round(1).tolist())


if __name__ == "__main__":
    main(*sys.argv[1:])
