"""The demo: a red digit over a green one, so that every patch mixes both, and a small model that has seen captions."""

from functools import partial
from pathlib import Path
from typing import Annotated, Any

import numpy as np
import torch
from numpy.typing import NDArray
from pydantic import Field
from torch import Tensor

from fedsim.clients.multimodal import digit_demos
from fedsim.clients.multimodal.digit_demos import NAMES, Digits
from fedsim.clients.multimodal.feeding import Lines, answer_losses, scores_at
from fedsim.toolkit.randomness import stream

COLOURS = ("red", "green")
_QUESTION = "What is the {} digit ?"
_LAYERS, _WIDTH = 2, 96
_CAPTIONED, _STEPS, _BATCH, _RATE = 4000, 600, 32, 2e-3

_Images = Annotated[int, Field(ge=1, le=30_000)]


def overlays(digits: str, split: str, count: int) -> tuple[NDArray[np.uint8], NDArray[np.int64]]:
    """Images, and for each its red and its green digit, which differ. A smaller count gives the first of these."""
    images, labels = digit_demos.handwriting(digits)[split]
    pairs = stream(0, f"{split} overlays").integers(len(labels), size=(2 * count + 20, 2))
    pairs = pairs[labels[pairs[:, 0]] != labels[pairs[:, 1]]][:count]
    red, green = images[pairs[:, 0]], images[pairs[:, 1]]
    return np.stack([red, green, np.zeros_like(red)], axis=-1), labels[pairs]


def rows(digits: Digits = "digits", train: _Images = 1000, test: _Images = 200) -> dict[str, list[dict[str, str]]]:
    """Every image is asked both questions, so no model that ignores the question is right more than half the time."""
    found: dict[str, list[dict[str, str]]] = {"train": [], "test": []}
    for split, count in (("train", train), ("test", test)):
        for pixels, labels in zip(*overlays(digits, split, count), strict=True):
            image = digit_demos.as_cell(pixels)
            found[split] += [
                {"image": image, "question": _QUESTION.format(colour), "answer": NAMES[label], "colour": colour}
                for colour, label in zip(COLOURS, labels, strict=True)
            ]
    return found


def model(digits: str) -> Path:
    return digit_demos.demo_folder(f"moda-{digits}-1", partial(_after_stage_one, digits))


def _after_stage_one(digits: str) -> tuple[Any, Any]:
    """Pretrain the demo's model on captions such as "red three green five". It sees no question."""
    network, processor = digit_demos.small_llava([*_QUESTION.format("").split(), *COLOURS, *NAMES], _LAYERS, _WIDTH)
    # As large as the gate's normalised states. At the usual 0.02, it would hardly hear the question.
    torch.nn.init.normal_(network.get_input_embeddings().weight)
    images, labels = overlays(digits, "train", _CAPTIONED)
    features, rng = digit_demos.calibrate(network, processor, list(images)), stream(0, "captions")
    captions = processor.tokenizer([f"red {NAMES[red]} green {NAMES[green]} <end>" for red, green in labels])

    def loss() -> Tensor:
        batch = rng.choice(len(labels), _BATCH, replace=False)
        model, visual = digit_demos.showing(network, features[batch])
        lines = Lines.of(visual, [captions["input_ids"][row] for row in batch])
        return answer_losses(scores_at(model, lines.inputs, lines.is_answering), lines).mean()

    digit_demos.pretrain(network, loss, _STEPS, _RATE)
    return network, processor
