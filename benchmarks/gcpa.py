"""GCPA beside its baselines: python benchmarks/gcpa.py FOLDER [mnist] [mismatched] [words] [ntrex]

It needs FEDSIM_DATA, and downloads the encoders. Their embeddings are kept in FOLDER, so each runs once.
"""

import os
import sys
import time
from pathlib import Path

import numpy as np
import pandas as pd
import torch

import fedsim
from fedsim.clients.multimodal.gcpa import encode
from fedsim.clients.multimodal.gcpa.demo import views
from fedsim.common.randomness import stream
from fedsim.comparison.intervals import mean_and_margin
from fedsim.data.readers.arrays import read_idx
from fedsim.data.sheet import Reading

MINILM = "sentence-transformers/all-MiniLM-L6-v2"
METRICS = ["rank1", "worst_rank1", "drift", "stitching"]


def source(name):
    return Path(os.environ["FEDSIM_DATA"], name)


def mnist():
    sheet = read_idx(source("mnist/train-images-idx3-ubyte.gz"), Reading())
    seen = views(sheet.x[:5000, 0] / 255, blur=1.5).values()
    encoders = {"microsoft/resnet-18": 64, "microsoft/resnet-50": 64, "facebook/dinov2-small": 56}
    return {"label": sheet.cells["y"].to_numpy()[:5000]} | {
        Path(model).name: encode(model, torch.from_numpy(images[:, None]), size)
        for (model, size), images in zip(encoders.items(), seen, strict=True)
    }


def words():
    """Each encoder sees its own random half of each of 2,000 WordNet glosses."""
    glosses = pd.read_csv(source("wordnet/glosses.csv.gz")).sample(2000, random_state=0)
    found = {"label": glosses["category"].to_numpy(str)}
    for model in (MINILM, "intfloat/e5-small-v2", "distilbert/distilbert-base-uncased", "distilbert/distilgpt2"):
        rng = stream(0, "half of the words", model)
        halves = [
            " ".join(each[index] for index in sorted(rng.permutation(len(each))[: (len(each) + 1) // 2]))
            for each in glosses["text"].str.split()
        ]
        found[Path(model).name] = encode(model, halves)
    return found


def ntrex():
    table = pd.read_csv(source("ntrex/parallel.csv.gz"))
    encoders = {
        "eng": MINILM,
        "deu": "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2",
        "fra": "intfloat/e5-small-v2",
    }
    embedded = {language: encode(model, table[language].tolist()) for language, model in encoders.items()}
    return {"document": table["document"].to_numpy(str)} | embedded


EXPERIMENTS = {
    "mnist": (mnist, {}),
    "mismatched": (mnist, {"client.shuffled": 0.75, "compare.seeds": [0]}),
    "words": (words, {"compare.seeds": [0]}),
    "ntrex": (ntrex, {"data.group": "document"}),
}


def main(folder, *names):
    Path(folder).mkdir(parents=True, exist_ok=True)
    for name in names or EXPERIMENTS:
        (embed, overrides), started = EXPERIMENTS[name], time.process_time()
        if not (file := Path(folder, f"{embed.__name__}.npz")).exists():
            np.savez(file, **embed())
        overrides = overrides | {"data.source": file, "compare.workers": 1}
        fedsim.compare("papers/gcpa", out := Path(folder, name), overrides=overrides, resume=out.exists())
        runs = pd.read_csv(out / "compare.csv")
        print(f"\n{name}, {time.process_time() - started:.0f} CPU seconds")
        print(runs.groupby("arm", sort=False)[[metric for metric in METRICS if metric in runs]].mean().round(3))
        print((by_seed := runs.pivot_table("rank1", "arm", "seed", sort=False)).round(3))
        for baseline in ("gpa", "gcca"):
            gain, margin = mean_and_margin(by_seed.loc["gcpa"] - by_seed.loc[baseline])
            print(f"GCPA less {baseline}: {gain:.3f} ± {margin:.3f}", flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
