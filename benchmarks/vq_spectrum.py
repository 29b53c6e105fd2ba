"""The codebook penalty beside its baselines: python benchmarks/vq_spectrum.py FOLDER

Fashion-MNIST comes from FEDSIM_DATA. Runs that FOLDER holds are not repeated. It draws FOLDER/spectra.png.

For each way of training codes, SimVQ and IBQ:

1. At TUNING_SEED, each of WEIGHTS trains an autoencoder. Among those that raise `used_rank` 1.3-fold over the weight 0
   on validation rows, or among all if none does, the one with the best PSNR there is chosen.
2. At each of SEEDS, the chosen weight and the weight 0 each train an autoencoder, and then a prior over its codes.
3. The measures are `used_rank` and `psnr` on the test images, and the Fréchet distance between as many generated images
   and the test images, in the 128 pooled channels of ResNet-18's second stage.

The paper makes a claim for each measure. It is shown for a quantizer if the 95% interval of the paired differences
lies wholly on the better side of 0, refuted at this size if it lies wholly on the worse side, and else not settled.
"""

import sys
from functools import cache
from pathlib import Path

import numpy as np
import pandas as pd
import torch
from matplotlib.figure import Figure

import fedsim
from fedsim.comparison.intervals import mean_and_margin
from fedsim.data.sheet import Reading
from fedsim.data.sources import find_origin
from fedsim.models.pretrained.source import find_source

QUANTIZERS = ("simvq", "ibq")
WEIGHTS = (1e-5, 1e-4, 1e-3)
TUNING_SEED, SEEDS = 100, (1, 2, 3, 4)
IMAGES = 2000
SHARED = {
    "data": {"source": "fashion_mnist", "validation": 0.05},
    "partition": {"clients": 1},
    "evaluate": {"every": 0},
    "runtime": {"threads": 1, "workers": 1, "vectorize": False},
}
FALLING = {"optimizer": "adam", "batch_size": 16, "keep_optimizer": True, "schedule": {"name": "cosine", "floor": 0.1}}
METRICS = ["effective_rank", "used_rank", "usage", "psnr", "nats", "frechet"]


def run(out, scenario):
    if not (out / "summary.json").exists() or fedsim.load(out).status != "finished":
        fedsim.run(SHARED | scenario, out, resume=out.exists(), report=False)
    return fedsim.load(out)


def autoencoder(folder, quantizer, weight, seed):
    model = {"name": "vq-autoencoder", "quantizer": quantizer, "codes": 256, "dimensions": 16}
    training = {"seed": seed, "rounds": 10, "train": FALLING | {"lr": 3e-3, "steps": 100}}
    client = {"name": "vq-spectrum", "weight": weight}
    return run(folder / f"{quantizer}-{weight:g}-{seed}", training | {"model": model, "client": client})


def prior(of, seed):
    training = {"seed": seed, "rounds": 4, "train": FALLING | {"lr": 1e-2, "steps": 100}}
    model = {"name": "vq-prior", "autoencoder": str(of.path)}
    return run(of.path.with_name(f"{of.path.name}-prior"), training | {"model": model, "client": "vq-prior"})


def frechet(first, second):
    """The squared Fréchet distance between Gaussians that are fitted to two sets of rows."""
    one, other = np.cov(first.T), np.cov(second.T)
    shared = np.sqrt(np.linalg.eigvals(one @ other).real.clip(min=0)).sum()
    return float(np.square(first.mean(axis=0) - second.mean(axis=0)).sum() + np.trace(one + other) - 2 * shared)


@cache
def resnet():
    from transformers import AutoModel

    return find_source("microsoft/resnet-18", None).read(AutoModel, "weights").eval()


@torch.no_grad()
def features(images):
    stages = torch.nn.Sequential(resnet().embedder, *resnet().encoder.stages[:2])
    blocks = ((images.expand(-1, 3, -1, -1) - 0.45) / 0.225).split(250)
    return torch.cat([stages(block).mean(dim=(2, 3)) for block in blocks]).double().numpy()


def chosen_weight(folder, quantizer):
    tried = {weight: autoencoder(folder, quantizer, weight, TUNING_SEED).metrics for weight in (0, *WEIGHTS)}
    table = pd.DataFrame(tried).T[[f"validation_{name}" for name in METRICS[:4]]]
    print(quantizer, "on validation rows", table.to_string(), sep="\n", flush=True)
    ranks = table["validation_used_rank"]
    raising = [weight for weight in WEIGHTS if ranks[weight] >= 1.3 * ranks[0]]
    return max(raising or WEIGHTS, key=table["validation_psnr"].get)


def measured(folder, quantizer, weight, seed, real):
    first = autoencoder(folder, quantizer, weight, seed)
    second = prior(first, seed)
    generated = features(second.model.sample(IMAGES, seed))
    return first.metrics | {"nats": second.metrics["loss"], "frechet": frechet(generated, real)}


def draw(folder, weights):
    axes = Figure(figsize=(6, 3.6), layout="constrained").subplots()
    for quantizer, chosen in weights.items():
        for weight in (0, chosen):
            table = pd.read_csv(autoencoder(folder, quantizer, weight, SEEDS[0]).path / "autoencoder/spectrum.csv")
            values = table[table["vectors"] == "codebook"].set_index("direction")["singular_value"]
            axes.semilogy(values / values[1], label=f"{quantizer}, weight {weight:g}")
    axes.set(xlabel="direction", ylabel="singular value, as a share of the largest")
    axes.figure.legend(loc="outside right upper", frameon=False)
    axes.figure.savefig(folder / "spectra.png", dpi=110)


def main(folder):
    weights = {quantizer: chosen_weight(folder, quantizer) for quantizer in QUANTIZERS}
    pixels = np.asarray(find_origin("data", "fashion_mnist", folder).read(Reading()).test[0].x)
    real, more = (features(part) for part in (torch.tensor(pixels).view(-1, 1, 28, 28) / 255).split(IMAGES)[:2])
    print(f"Two sets of real images lie {frechet(real, more):.3f} apart.")
    for quantizer, chosen in weights.items():
        plain, penalised = (
            pd.DataFrame([measured(folder, quantizer, weight, seed, real) for seed in SEEDS])[METRICS]
            for weight in (0, chosen)
        )
        mean, margin = mean_and_margin((penalised - plain).T)
        means = {"weight 0": plain.mean(), f"weight {chosen:g}": penalised.mean()}
        table = pd.DataFrame(means | {"difference": mean, "low": mean - margin, "high": mean + margin})
        print(quantizer, table.round(3).to_string(), sep="\n", flush=True)
    draw(folder, weights)


if __name__ == "__main__":
    if len(sys.argv) != 2:
        sys.exit(__doc__)
    main(Path(sys.argv[1]).resolve())
