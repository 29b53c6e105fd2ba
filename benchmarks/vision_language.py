"""MoDA and Align-TI beyond their own comparisons: python benchmarks/vision_language.py EXPERIMENT FOLDER

    gates       MoDA beside its four baselines, where the language model reads the question too
    mechanism   MoDA on overlaid MNIST digits, where only the gate reads the question
    grid        The steps that Align-TI and its baselines take to 90%, and where the teacher looks
    prose       `fedsim compare papers/align-ti-text` for 150 steps, over three seeds
    smolvlm     Both on SmolVLM-256M-Instruct, with a few CIFAR-10 images

Runs that FOLDER already holds are not repeated.

`gates` and `grid` test the papers' claims. Every arm tries as many learning rates, at TUNING_SEED, and keeps the
best on validation rows. A claim is shown if the 95% interval of the paired differences lies wholly on the better side
of 0, refuted at this size if it lies wholly on the worse side, and else not settled.

- `gates`: the test accuracy of MoDA less that of no gate, after 400 steps, at SEEDS. The loss decides the tuning.
- `grid`: the steps of Align-TI less those of plain distillation, at SEEDS, until 90% of the test answers are right.
  That is checked every 25 steps, and a run that is not there by MOST_STEPS counts as taking so many. The experiment
  counts only if the teacher's chosen layer gives the asked cell over half of IVA's weight.
"""

import sys
import time
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch
from PIL import Image

import fedsim
from fedsim.clients.multimodal import moda
from fedsim.clients.multimodal.align_ti.demo import QUESTIONS
from fedsim.comparison.intervals import mean_and_margin
from fedsim.data.sheet import ARRAY_LABEL, Reading
from fedsim.data.sources import find_origin
from fedsim.engine.build import build_federation
from fedsim.scenario.document import read_document
from fedsim.strategies.multimodal.align_ti import AlignTi

ALONE = {"runtime.threads": 1, "runtime.workers": 1}
OVERLAYS = {
    "data.options": {"digits": "mnist", "train": 4000, "test": 500},
    "model": {"path": "demo:mnist", "lora": {"targets": None}},
    "train": {"lr": 1e-3, "steps": 250},
    "client": {"prompt": "digit", "gate_rate": 1},
}
VALIDATING = {"data.validation": 0.15, "data.group": "image"}
TUNING_SEED, SEEDS = 100, (1, 2, 3, 4)
GATES = ("none", "mlp", "self-attention", "blind", "cross-attention")
TERMS = {
    "kd": {"client.iva": 0, "client.tpa": 0},
    "uniform": {"client.layer": "uniform"},
    "align-ti": {},
}
GRID_RATES = (2e-3, 5e-3)
TARGET, STEPS_A_CHECK, MOST_STEPS = 0.9, 25, 800
SMOLVLM = "HuggingFaceTB/SmolVLM-256M-Instruct"
CLASSES = ("airplane", "car", "bird", "cat", "deer", "dog", "frog", "horse", "ship", "truck")


def compare(scenario: Any, folder: Path, overrides: dict[str, Any], seeds: list[int], arms: Any = None) -> pd.DataFrame:
    """`arms` names some of the scenario's own."""
    values = read_document(scenario, {}).values
    kept = {arm: values["compare"]["arms"][arm] for arm in arms or values["compare"]["arms"]}
    values = values | {"compare": values["compare"] | {"arms": kept, "seeds": seeds, "workers": 1}}
    cells = fedsim.compare(values, folder, resume=True, overrides=ALONE | overrides).cells
    print(cells.filter(regex="^(?!client_|row_|worst_)").to_string())
    return cells


def run(scenario: str, out: Path, overrides: dict[str, Any], callbacks: Any = ()) -> fedsim.Run:
    if not (out / "summary.json").exists() or fedsim.load(out).status != "finished":
        fedsim.run(scenario, out, resume=out.exists(), overrides=ALONE | overrides, callbacks=callbacks, report=False)
    return fedsim.load(out)


def print_differences(table: pd.DataFrame, first: str) -> None:
    """`table` has a row for each seed and a column for each arm."""
    mean, margin = mean_and_margin(table.rsub(table[first], axis=0).T)
    columns = {"mean": table.mean(), f"{first} less it": mean, "low": mean - margin, "high": mean + margin}
    print(table.round(3).to_string(), pd.DataFrame(columns).round(3).to_string(), sep="\n", flush=True)


def gates(folder: Path) -> None:
    def trained(gate: str, key: str, rate: float, seed: int) -> dict[str, float]:
        changes = VALIDATING | {"seed": seed, "model.gate": gate, key: rate, "client.pictured": 0}
        return run("papers/moda", folder / f"{gate}-{rate:g}-{seed}", changes).metrics

    found = {}
    for gate in GATES:
        key, rates = ("train.lr", (3e-3, 5e-3)) if gate == "none" else ("client.gate_rate", (0.1, 0.3))
        losses = {rate: trained(gate, key, rate, TUNING_SEED)["validation_loss"] for rate in rates}
        print(f"{gate}: validation loss by {key}: {losses}", flush=True)
        found[gate] = pd.DataFrame([trained(gate, key, min(losses, key=losses.get), seed) for seed in SEEDS])
    table = pd.DataFrame({gate: own["accuracy"] for gate, own in found.items()})
    print_differences(table.assign(swapped=found["cross-attention"]["swapped_accuracy"]), "cross-attention")


def mechanism(folder: Path) -> pd.DataFrame:
    return compare("papers/moda", folder, OVERLAYS, [0], ["moda", "blind"])


def steps_to_target(out: Path, overrides: dict[str, Any], metric: str) -> int:
    """At a constant rate. The run ends a round after it gets there."""
    scores = [0.0]

    class Watching(fedsim.Callback):
        def round_ended(self, record: dict[str, Any]) -> None:
            scores.append(record[metric])

    class UntilTarget(AlignTi):
        def select(self, round: fedsim.Round) -> Any:
            if max(scores) >= TARGET:
                round.stop()
            return super().select(round)

    checks = {"rounds": MOST_STEPS // STEPS_A_CHECK, "train.steps": STEPS_A_CHECK, "evaluate.every": 1}
    # Only one split is scored, to save time.
    rows = VALIDATING | {"data.options.test": 1} if metric.startswith("validation") else {}
    changes = rows | checks | {"train.schedule": None, "client.rollouts": 0, "strategy": UntilTarget}
    history = run("papers/align-ti", out, changes | overrides, [Watching()]).history
    return STEPS_A_CHECK * int(min(history["round"][history[metric] >= TARGET], default=checks["rounds"]))


def grid(folder: Path) -> None:
    shares, accuracy = teacher_on_grids()
    print(f"The teacher's accuracy is {accuracy:.3f}. The asked cell's share by layer: {np.round(shares, 3)}")

    def steps(arm: str, rate: float, seed: int, metric: str) -> int:
        changes = TERMS[arm] | {"train.lr": rate, "seed": seed}
        return steps_to_target(folder / f"{arm}-{rate:g}-{seed}", changes, metric)

    table, rates = pd.DataFrame(), {}
    for arm in TERMS:
        tried = {rate: steps(arm, rate, TUNING_SEED, "validation_accuracy") for rate in GRID_RATES}
        rates[arm], started = min(tried, key=tried.get), time.process_time()
        table[arm] = [steps(arm, rates[arm], seed, "accuracy") for seed in SEEDS]
        seconds = (time.process_time() - started) / len(SEEDS)
        print(f"{arm}: steps on validation rows by rate: {tried}. {seconds:.1f} CPU seconds a run.", flush=True)
    runs = (fedsim.load(folder / f"align-ti-{rates['align-ti']:g}-{seed}") for seed in SEEDS)
    print("IVA took the layers", [int(each.metrics["teacher_layer"]) for each in runs])
    print_differences(table, "align-ti")


def teacher_on_grids() -> tuple[list[float], float]:
    """On the test rows: each layer's weight on the cell of a question that asks about one, and its accuracy."""
    as_student = {"model.path": None, "model.blocks": [0, 1, 2, 3], "client.rollouts": 0}
    federation = build_federation(read_document("papers/align-ti", ALONE | as_student))
    client: Any = federation.client
    rows = federation.partition.dataset.test
    asked = client.read(rows.cells)
    shares = [own[:, QUESTIONS[each.text][0]] for each, own in zip(asked, client.attention(asked), strict=True)]
    return torch.stack(shares).mean(dim=0).tolist(), client.score({}, rows)["accuracy"]


def prose(folder: Path) -> pd.DataFrame:
    scenario = read_document("papers/align-ti-text", {"train.steps": 150}).values
    scenario["compare"]["arms"]["kd-longer"]["train.steps"] = 420
    return compare(scenario, folder, {}, [0, 1, 2])


def photographs(folder: Path) -> dict[str, str]:
    """Two training images and one test image of each class, with two questions each."""
    source, files = find_origin("data", "cifar10", folder).read(Reading()), {}
    for split, sheet, each in (("source", source.sheets[0], 2), ("test", source.test[0], 1)):
        labels, rows = sheet.cells[ARRAY_LABEL].to_numpy(), []
        for label, name in enumerate(CLASSES):
            for row in np.flatnonzero(labels == label)[:each]:
                pixels, image = np.asarray(sheet.x)[row], f"{split}-{row}.png"
                Image.fromarray(pixels if pixels.shape[-1] == 3 else pixels.transpose(1, 2, 0)).save(folder / image)
                kind = "An animal." if 2 <= label <= 7 else "A vehicle."
                rows += [(image, "What is this?", f"{name.title()}."), (image, "Is this an animal or a vehicle?", kind)]
        files[split] = str(folder / f"{split}.csv")
        pd.DataFrame(rows, columns=["image", "question", "answer"]).to_csv(files[split], index=False)
    return files


def smolvlm(folder: Path) -> None:
    from transformers import AutoModelForImageTextToText, AutoProcessor

    folder.mkdir(parents=True, exist_ok=True)
    shared = {"data": photographs(folder.resolve()), "partition": {"clients": 1}, "evaluate": {"every": 0}}
    untrained = {"train": {"lr": 0, "steps": 1}}
    image, question = Image.open(folder / pd.read_csv(folder / "test.csv")["image"][0]), "What is this?"

    arms = {"base": untrained | {"model.gate": "none"}, "moda": {}}
    gating = {
        "model": {"name": "moda", "path": SMOLVLM, "start": "identity"},
        "client": "moda",
        "train": {"optimizer": "adamw", "lr": 2e-4, "batch_size": 2, "steps": 20},
        "compare": {"arms": arms},
    }
    compare(shared | gating, folder / "moda", {}, [0])
    (saved,) = folder.glob("moda/**/moda*/**/gated/global")
    print("MoDA, reloaded:", moda.load(saved).answer(image, question, 8))

    arms = {"untrained": untrained | {"client": {"iva": 0, "tpa": 0}}, "align-ti": {}}
    distilling = {
        "model": {"name": "student", "teacher": SMOLVLM, "blocks": [*range(16), *range(26, 30)], "rank": 8},
        "strategy": "align-ti",
        "client": {"name": "align-ti", "pairs": 4, "rollouts": 0},
        "train": {"optimizer": "adamw", "lr": 1e-3, "batch_size": 2, "steps": 20},
        "compare": {"arms": arms},
    }
    compare(shared | distilling, folder / "align-ti", {}, [0])
    (saved,) = folder.glob("align-ti/**/align-ti*/**/student/global")
    student, processor = AutoModelForImageTextToText.from_pretrained(saved), AutoProcessor.from_pretrained(saved)
    print("The student, reloaded:", moda.attaching.Gated(student, processor, None).answer(image, question, 8))


if __name__ == "__main__":
    experiments = {each.__name__: each for each in (gates, mechanism, grid, prose, smolvlm)}
    if len(sys.argv) != 3 or sys.argv[1] not in experiments:
        sys.exit(__doc__)
    experiments[sys.argv[1]](Path(sys.argv[2]))
