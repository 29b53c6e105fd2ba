"""What the models and the clients that learn to answer questions have in common."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Annotated, Any, NoReturn

import numpy as np
import torch
from pydantic import Field
from torch import Tensor

from fedsim import InputError, Rows, SettingError, Weights, Written
from fedsim.clients.language.causal import Causal
from fedsim.clients.language.tuning import TuningClient
from fedsim.clients.multimodal.feeding import Lines, answer_losses, row_means
from fedsim.clients.multimodal.questions import Columns, Example, Picture, Question, QuestionEncoder, read_questions
from fedsim.toolkit.options import suggest
from fedsim.toolkit.pretrained import ModelSource, find_source

ColumnsOption = Annotated[Columns | None, Field(description="Other names for `image`, `question` and `answer`.")]
Tiles = Annotated[bool, Field(description="Let SmolVLM split an image into tiles, and Qwen-VL exceed 576 tokens.")]
MaxTokens = Annotated[
    int | None, Field(ge=8, description="The most text tokens in a row. Default: the model's limit, up to 512.")
]

_DEMO = "demo:"
_DEMO_DIGITS = ("digits", "mnist")
_SHOWN_SIDE = 64


def find_model(key: str, path: str, revision: str | None, demo: Callable[[str], Path]) -> ModelSource:
    """`demo:digits` and `demo:mnist` stand for the folder that `demo` builds from those images."""
    if path.startswith(_DEMO):
        if (digits := path.removeprefix(_DEMO)) not in _DEMO_DIGITS:
            raise SettingError(key, f"there is no such demo. {suggest(path, [_DEMO + n for n in _DEMO_DIGITS])}")
        path = str(demo(digits))
    return find_source(path, revision)


def refuse_prepared_rows(output: str) -> NoReturn:
    raise InputError(f"this model reads images and questions, not tensors. Load it from the run's {output}/ folder.")


def answer_metrics(logits: Tensor, lines: Lines) -> dict[str, Tensor]:
    """Each row's loss and exact match. Greedy decoding matches exactly if every token is the likeliest."""
    wrong = row_means((logits.argmax(dim=1).cpu() != lines.targets).float(), lines.is_answering)
    return {"accuracy": wrong == 0, "loss": answer_losses(logits, lines)}


def as_square(values: Tensor) -> list[list[float]]:
    """Arrange one value per visual token as a square grid, in reading order and padded with zeros."""
    side = math.isqrt(len(values) - 1) + 1
    return torch.nn.functional.pad(values.float(), (0, -len(values) % side)).view(-1, side).tolist()


def in_grey(picture: Picture) -> list[list[int]]:
    grey: list[list[int]] = np.asarray(picture.open().convert("L").resize((_SHOWN_SIDE, _SHOWN_SIDE))).tolist()
    return grey


class AnsweringClient(TuningClient):
    encoder: QuestionEncoder
    needs_images = False

    def __init__(self, columns: Columns | None) -> None:
        self.columns = columns or Columns()
        self.as_written = self.columns.as_written

    def defaults(self) -> dict[str, Any]:
        return super().defaults() | {"rounds": 1}

    def setup(self) -> None:
        self._scores = {}

    def read(self, cells: Written, with_answers: bool = True) -> list[Question]:
        questions, column = read_questions(cells, self.columns, with_answers), self.columns.image
        for index, question in enumerate(questions):
            if question.picture and not self.encoder.projector:
                problem = f"is an image, and {self.encoder.source.path} reads only text. Name a vision-language model."
                raise cells.fault(index, column, problem)
            if self.needs_images and not question.picture:
                raise InputError(
                    f"{cells.where(index)}: there is no image in a column {column!r}. "
                    "Give every row one, or name their column in client.columns.image."
                )
        return questions

    def check(self, rows: Rows) -> None:
        questions = self.read(rows.cells)
        for picture in {each.picture.content: each.picture for each in questions if each.picture}.values():
            picture.open()
        examples = [self.encoder.example(question) for question in questions]
        for index, example in enumerate(examples):
            if not example.question:
                raise rows.cells.fault(index, self.columns.question, "has no tokens. Write it in other words.")
        self.note_cut(sum(example.is_cut for example in examples), rows)

    def writer(self, weights: Weights, questions: Sequence[Question]) -> tuple[Causal, list[list[int]]]:
        """The model with these rows' images in it, and their prompts."""
        raise NotImplementedError

    def predict_written(self, weights: Weights, cells: Written) -> dict[str, Any]:
        """Each question's greedy answer, of up to half of `max_tokens`."""
        answers = []
        for part in self.parts(self.read(cells, with_answers=False)):
            causal, prompts = self.writer(weights, part)
            room = max(min(self.encoder.max_tokens // 2, self.encoder.limit - max(map(len, prompts))), 1)
            answers += [self.encoder.decode(each.ids) for each in causal.generate(prompts, room, self.encoder.ends)]
        return {"prediction": answers}

    def examples(self, questions: Sequence[Question]) -> list[Example]:
        return [self.encoder.example(question) for question in questions]

    def parts(self, rows: list[Any]) -> Iterator[list[Any]]:
        """Split rows into batches that fit in memory."""
        size = self.train.micro_batch or self.train.batch_rows(max(len(rows), 1))
        return (rows[start : start + size] for start in range(0, len(rows), size))

    @staticmethod
    def means(parts: Sequence[Mapping[str, Tensor]]) -> dict[str, float]:
        """Average metrics that have one value per row, over all the batches."""
        return {name: float(torch.cat([part[name].double() for part in parts]).mean()) for name in parts[0]}
