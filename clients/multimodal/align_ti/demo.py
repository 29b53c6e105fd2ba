"""The demos: questions about a grid of four digits, with a teacher and a student for them; and windows of prose."""

import re
from functools import partial
from pathlib import Path
from typing import Annotated, Any

import numpy as np
import torch
from numpy.typing import NDArray
from pydantic import Field
from torch import Tensor
from torch.nn.functional import cross_entropy

from fedsim.clients.multimodal import digit_demos
from fedsim.clients.multimodal.digit_demos import NAMES, SIDE, Digits
from fedsim.clients.multimodal.feeding import Lines, answer_losses, scores_at
from fedsim.toolkit.options import NameOrPath
from fedsim.toolkit.pretrained import IGNORED, find_source
from fedsim.toolkit.randomness import stream

_CELLS = ("top left", "top right", "bottom left", "bottom right")
QUESTIONS = {
    f"{place} {wording}": (cell, answer.replace("PLACE", place))
    for cell, place in enumerate(_CELLS)
    for wording, answer in (("is which digit ?", "{} is at the PLACE ."), ("corner shows what ?", "{} is there ."))
}
"""Each with the cell that it asks about, and its answer. The location comes first, so that the question's later tokens
know where to look. The digit starts the answer, so the answer's own tokens come too late to look for it."""
_WORDS_OF_PLACE = 2
_TEACHER, _STUDENT = (4, 128), (2, 48)
_GRIDS, _STEPS, _BATCH, _RATE = 1000, 600, 24, 1e-3
_WINDOW = 8

_Rows = Annotated[int, Field(ge=1, le=30_000)]


def grids(digits: str, split: str, count: int) -> tuple[list[NDArray[np.uint8]], NDArray[np.int64]]:
    """Images, and the four digits of each in reading order."""
    from PIL import Image

    images, labels = digit_demos.handwriting(digits)[split]
    chosen = stream(0, f"{split} grids").integers(len(labels), size=(count, 4))
    cells = [[np.asarray(Image.fromarray(images[one]).resize((SIDE // 2,) * 2)) for one in four] for four in chosen]
    return [np.block([four[:2], four[2:]]) for four in cells], labels[chosen]


def _answer(question: str, labels: NDArray[np.int64]) -> str:
    cell, answer = QUESTIONS[question]
    return answer.format(NAMES[labels[cell]])


def rows(digits: Digits = "digits", train: _Rows = 500, test: _Rows = 100) -> dict[str, list[dict[str, str]]]:
    """Two questions about each image."""
    found: dict[str, list[dict[str, str]]] = {"train": [], "test": []}
    for split, count in (("train", train), ("test", test)):
        rng = stream(0, f"{split} questions")
        for pixels, labels in zip(*grids(digits, split, count), strict=True):
            image, asked = digit_demos.as_cell(pixels), rng.choice(list(QUESTIONS), 2, replace=False).tolist()
            found[split] += [{"image": image, "question": text, "answer": _answer(text, labels)} for text in asked]
    return found


def teacher(digits: str) -> Path:
    return digit_demos.demo_folder(f"align-ti-teacher-{digits}-3", partial(_taught, digits))


def student(digits: str) -> Path:
    return digit_demos.demo_folder(f"align-ti-student-{digits}-3", partial(_untrained, digits))


def _untrained(digits: str) -> tuple[Any, Any]:
    network, processor = _new(*_STUDENT)
    digit_demos.calibrate(network, processor, grids(digits, "train", _GRIDS // 10)[0])
    return network, processor


def _new(layers: int, width: int) -> tuple[Any, Any]:
    texts = " ".join(f"{question} {answer}" for question, (_, answer) in QUESTIONS.items())
    # Llama's defaults suit wide models and long texts. With them, these often never learn which cell is asked about.
    llama: dict[str, Any] = {"initializer_range": width**-0.5, "rope_theta": 100.0}
    return digit_demos.small_llava([*texts.replace("{}", "").split(), *NAMES], layers, width, cells=2, **llama)


def _taught(digits: str) -> tuple[Any, Any]:
    """Train the demo's teacher. Nothing supervises its attention, and each step draws new grids.

    It learns the answers, each visual token's digit, and the requested digit at each question token after the location.
    """
    (network, processor), rng = _new(*_TEACHER), stream(0, "teacher's rows")
    images, in_grids = grids(digits, "train", _GRIDS)
    features, labels = digit_demos.calibrate(network, processor, images).flatten(0, 1), in_grids.flatten()
    tokenizer = processor.tokenizer
    names = torch.tensor(tokenizer.convert_tokens_to_ids(list(NAMES)))

    def loss() -> Tensor:
        cells, asked = rng.integers(len(labels), size=(_BATCH, 4)), rng.choice(list(QUESTIONS), _BATCH).tolist()
        answers = [f"{_answer(text, labels[four])} <end>" for text, four in zip(asked, cells, strict=True)]
        model, visual = digit_demos.showing(network, features[torch.from_numpy(cells)])
        prompts = [four + ids for four, ids in zip(visual, tokenizer(asked)["input_ids"], strict=True)]
        lines = Lines.of(prompts, tokenizer(answers)["input_ids"])
        digits, named = names[labels[cells]], torch.full_like(lines.ids, IGNORED)
        named[:, :4] = digits
        for row, (text, prompt) in enumerate(zip(asked, prompts, strict=True)):
            named[row, 4 + _WORDS_OF_PLACE : len(prompt)] = digits[row, QUESTIONS[text][0]]
        logits = scores_at(model, lines.inputs, lines.is_real)
        naming = cross_entropy(logits, named[lines.is_real], ignore_index=IGNORED)
        return answer_losses(logits[lines.is_answering[lines.is_real]], lines).mean() + naming

    digit_demos.pretrain(network, loss, _STEPS, _RATE)
    return network, processor


def prose(
    tokenizer: NameOrPath = "distilbert/distilgpt2", train: _Rows = 600, test: _Rows = 100
) -> dict[str, list[dict[str, str]]]:
    """Windows of 8 and 8 tokens from the paragraphs of Python's own help. One topic in five is held out."""
    from pydoc_data.topics import topics

    from transformers import AutoTokenizer

    cut, known = find_source(tokenizer, None).read(AutoTokenizer, "tokenizer"), set()
    found: dict[str, list[dict[str, str]]] = {"train": [], "test": []}
    for number, (_, text) in enumerate(sorted(topics.items())):
        for paragraph in (" ".join(block.split()) for block in text.split("\n\n")):
            if paragraph in known or len(re.findall(r"[^A-Za-z ]", paragraph)) > len(paragraph) / 15:
                continue  # topics repeat one another, and hold code
            known.add(paragraph)
            ids = cut(paragraph, add_special_tokens=False, verbose=False)["input_ids"]
            for start in range(0, len(ids) - 2 * _WINDOW + 1, 2 * _WINDOW):
                halves = [cut.decode(ids[first : first + _WINDOW]) for first in (start, start + _WINDOW)]
                if halves[1].startswith(" ") and "".join(halves).isascii():
                    found["train" if number % 5 else "test"].append({"question": halves[0], "answer": halves[1]})
    counts = {"train": train, "test": test}
    return {
        split: [own[index] for index in stream(0, f"{split} prose").permutation(len(own))[: counts[split]]]
        for split, own in found.items()
    }
