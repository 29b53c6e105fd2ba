"""MoDA and Align-TI beyond their own comparisons: python benchmarks/vision_language.py EXPERIMENT FOLDER

    mechanism   MoDA on overlaid MNIST digits, where only the gate reads the question
    ordinary    The same where the language model reads it too, over three seeds
    grid        `fedsim compare papers/align-ti` over three seeds, and where its teacher looks
    prose       `fedsim compare papers/align-ti-text` for 150 steps, over three seeds
    smolvlm     Both on SmolVLM-256M-Instruct, with a few CIFAR-10 images

Runs that FOLDER already holds are not repeated.
"""

import sys
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch
from PIL import Image

import fedsim
from fedsim.clients.multimodal import moda
from fedsim.clients.multimodal.align_ti.demo import QUESTIONS
from fedsim.data.sheet import ARRAY_LABEL, Reading
from fedsim.data.sources import find_origin
from fedsim.engine.build import build_federation
from fedsim.scenario.document import read_document

ALONE = {"runtime.threads": 1, "runtime.workers": 1}
OVERLAYS = {
    "data.options": {"digits": "mnist", "train": 4000, "test": 500},
    "model.path": "demo:mnist",
}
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


def mechanism(folder: Path) -> pd.DataFrame:
    return compare(
        "papers/moda", folder, OVERLAYS | {"client.prompt": "digit", "train.steps": 250}, [0], ["moda", "blind"]
    )


def ordinary(folder: Path) -> pd.DataFrame:
    return compare("papers/moda", folder, OVERLAYS, [0, 1, 2], ["none", "blind", "moda"])


def grid(folder: Path) -> None:
    cells = compare("papers/align-ti", folder, {}, [0, 1, 2])
    layer = int(cells["teacher_layer"].dropna().mode()[0])
    shares, accuracy = teacher_on_grids()
    print(
        f"The teacher's accuracy is {accuracy:.3f}. IVA took layer {layer}. The asked cell's share by layer: {shares}"
    )


def teacher_on_grids() -> tuple[list[float], float]:
    """On the test rows: each layer's weight on the cell of a question that asks about one, and its accuracy."""
    as_student = {"model.path": None, "model.blocks": [0, 1, 2, 3], "client.rollouts": 0}
    federation = build_federation(read_document("papers/align-ti", ALONE | as_student))
    client: Any = federation.client
    rows = federation.partition.dataset.test
    asked = [each for each in client.read(rows.cells) if len(QUESTIONS[each.text][0]) == 1]
    shares = [own[:, QUESTIONS[each.text][0][0]] for each, own in zip(asked, client.attention(asked), strict=True)]
    return torch.stack(shares).mean(dim=0).tolist(), client.score({}, rows)["accuracy"]


def prose(folder: Path) -> pd.DataFrame:
    scenario = read_document("papers/align-ti-text", {"train.steps": 150}).values
    scenario["compare"]["arms"]["kd-longer"]["train.steps"] = 420
    return compare(scenario, folder, {}, [0, 1, 2])


def photographs(folder: Path) -> dict[str, str]:
    """Two training images and one test image of each class, with two questions each."""
    source, files = find_origin("data", "cifar10", folder).read(Reading()), {}
    for side, sheet, each in (("source", source.sheets[0], 2), ("test", source.test[0], 1)):
        labels, rows = sheet.cells[ARRAY_LABEL].to_numpy(), []
        for label, name in enumerate(CLASSES):
            for row in np.flatnonzero(labels == label)[:each]:
                pixels, image = np.asarray(sheet.x)[row], f"{side}-{row}.png"
                Image.fromarray(pixels if pixels.shape[-1] == 3 else pixels.transpose(1, 2, 0)).save(folder / image)
                kind = "An animal." if 2 <= label <= 7 else "A vehicle."
                rows += [(image, "What is this?", f"{name.title()}."), (image, "Is this an animal or a vehicle?", kind)]
        files[side] = str(folder / f"{side}.csv")
        pd.DataFrame(rows, columns=["image", "question", "answer"]).to_csv(files[side], index=False)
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
    experiments = {each.__name__: each for each in (mechanism, ordinary, grid, prose, smolvlm)}
    if len(sys.argv) != 3 or sys.argv[1] not in experiments:
        sys.exit(__doc__)
    experiments[sys.argv[1]](Path(sys.argv[2]))
