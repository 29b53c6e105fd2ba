"""What turns rows into a model's inputs and targets. A run stores it, so that new rows are treated alike."""

import inspect
import math
from collections.abc import Iterable, Iterator, Mapping
from datetime import date
from pkgutil import resolve_name
from typing import Annotated, Any

import numpy as np
from numpy.typing import DTypeLike, NDArray
from pydantic import BaseModel, Field, FiniteFloat, SerializerFunctionWrapHandler, model_serializer

from fedsim import tasks
from fedsim.common.errors import InputError
from fedsim.data import sheet, tokens
from fedsim.data.batch import BatchForm
from fedsim.data.features import Feature
from fedsim.data.indices import Indices
from fedsim.data.inputs import Deferred, in_blocks
from fedsim.data.pixels import Pixels
from fedsim.data.summaries import Holdings, usable_spread
from fedsim.data.table import Table
from fedsim.tasks import IGNORED, FollowUp, SummedTask, Targets

START, UNKNOWN = "", "\N{REPLACEMENT CHARACTER}"
_MAX_CHARACTERS = 1000
_RARE = "format_1_day", "targets", "follow_up", "form", "is_raw", "metrics", "has_rows", "subgroups"


class TrainingDefaults(BaseModel):
    """The training settings that are chosen from a table's rows if the scenario leaves them out."""

    lr: Annotated[float, Field(gt=0, le=1)]
    head_bias: list[FiniteFloat] | None = None


class Preprocessor(BaseModel):
    """The fitted preprocessing, which turns rows into a model's inputs and targets.

    A run stores it as preparation.json, so that new rows are treated like the training rows. A method reads it as
    `model.preparation`.

    Attributes:
        task: The name of the task, such as `classification`.
        shape: The shape of one row's inputs.
        label: The name of the label column.
        classes: The user's label for each class index. It is empty unless the task has classes.
        positive: The index of the positive label in `classes`.
        class_weights: The weight of each class in the loss.
        target_mean: The mean by which a regression's target is standardised.
        target_spread: The standard deviation by which that target is standardised.
        features: A table's input columns, in the order of the inputs.
        array_mean: The mean of each channel or vector entry, if arrays are normalised.
        array_spread: The standard deviation of each channel or vector entry.
        pixels: The bit depth of images and how they are resized. A run stored in format 1 has none.
        text: The text column of a next-character task.
        characters: The vocabulary of that task.
        tokenized: The columns that a pretrained model's own tokenizer reads.
        has_messages: Whether `tokenized` is one column of dialogues.
        format_1_day: The day on which a language model's run of format 1 began. Its chat template read the clock.
        truncated_rows: How many rows were cut to `model.max_tokens`.
        rows_per_client: The mean number of training rows at a client.
        targets: The names, shape and scaling of the targets, where a row has several.
        follow_up: The time column and the intervals of a survival task.
        form: The form of a batch, where the model gets the user's own tensors or the task is the user's.
        is_raw: Whether arrays keep their own types and shapes.
        metrics: The names of the metrics of the user's own task.
        has_rows: False where each client loads its own data.
        subgroups: The names of the groups in each column of `evaluate.subgroups`.
    """

    task: str
    shape: list[int]
    label: str | None = None
    classes: list[Any] = []
    positive: int | None = None
    class_weights: list[float] | None = None
    target_mean: float = 0.0
    target_spread: float = 1.0
    features: list[Feature] = []
    array_mean: list[float] = []
    array_spread: list[float] = []
    pixels: Pixels | None = None
    text: str | None = None
    characters: list[str] = []
    tokenized: list[str] = []
    has_messages: bool = False
    format_1_day: str | None = None
    truncated_rows: int = 0
    rows_per_client: float = 0.0
    targets: Targets | None = None
    follow_up: FollowUp | None = None
    form: BatchForm | None = None
    is_raw: bool = False
    metrics: list[str] = []
    has_rows: bool = True
    subgroups: dict[str, list[str]] = {}

    @property
    def positive_label(self) -> Any:
        """The positive label as the user wrote it, or None if there is none."""
        return None if self.positive is None else self.classes[self.positive]

    @model_serializer(mode="wrap")
    def _stored(self, dump: SerializerFunctionWrapHandler) -> dict[str, Any]:
        """Leave out the rarely used fields that have their defaults."""
        rare = {name: type(self).model_fields[name].default for name in _RARE}
        return {key: value for key, value in dump(self).items() if key not in rare or value != rare[key]}

    def make_task(self) -> SummedTask:
        """Build the task that `task` names, with these classes and scales."""
        kind = resolve_name(tasks.REGISTRY[self.task].target)
        task: SummedTask = kind(**{name: getattr(self, name) for name in inspect.signature(kind).parameters})
        return task

    def encode_features(
        self, table: Table, rows: Indices, dtype: DTypeLike, withheld: Mapping[str, Indices] | None = None
    ) -> NDArray[Any]:
        """Turn some rows of a table into a matrix of inputs.

        Args:
            table: The table.
            rows: The indices of the rows.
            dtype: The type of the result.
            withheld: For each column's name, the rows whose value is to count as missing.
        """
        if len(rows) * self.shape[0] * np.dtype(dtype).itemsize > sheet.MAX_BYTES:
            raise InputError(
                f"{table.origin}: {len(rows):,} rows of {self.shape[0]:,} inputs would pass the limit of "
                f"{sheet.MAX_BYTES >> 30} GiB. Use fewer rows, drop columns, or lower data.text_features."
            )
        x, start = np.zeros((len(rows), self.shape[0]), dtype), 0
        for feature in self.features:
            feature.encode(table, rows, x[:, start : start + feature.width], (withheld or {}).get(feature.name))
            start += feature.width
        return x

    def encode_tokens(
        self, table: Table, rows: Indices, encoder: tokens.Encoder, with_response: bool
    ) -> tuple[NDArray[np.int32], int]:
        """Tokenize some rows of a table with a pretrained model's `encoder`.

        Returns:
            The token ids and their marks, in the shape (rows, 2, tokens), and how many rows were cut.
        """
        if self.task != "generation":
            return tokens.encode_texts(table, self.tokenized, rows, encoder)
        if self.has_messages:
            dialogues = tokens.read_messages(table, self.tokenized[0], with_response)
        else:
            dialogues = tokens.read_instructions(table, self.tokenized, self.label if with_response else None)
        if self.format_1_day:
            encoder = encoder.as_format_1(date.fromisoformat(self.format_1_day))
        return tokens.encode_dialogues(table, dialogues, rows, encoder)

    def fit_arrays(self, x: NDArray[Any] | Deferred, holdings: Holdings) -> None:
        """Fit each channel's mean and standard deviation. `x` must begin with the rows of `holdings`, in order."""
        channels, rows, size = self.shape[0], len(holdings.rows), math.prod(self.shape[1:])

        def read() -> Iterator[tuple[slice, NDArray[Any]]]:
            return ((span, block.reshape(len(block), channels, -1)) for span, block in in_blocks(x, rows))

        def means(topic: str, of_rows: Iterable[tuple[slice, NDArray[Any]]]) -> list[float]:
            shares = np.zeros((channels, holdings.owners.max() + 1))
            summed = 0
            for span, sums in of_rows:
                summed += len(sums) * size
                for own, values in zip(shares, sums.T, strict=True):
                    np.add.at(own, holdings.owners[span], values)
            count = max(holdings.count("values in a channel", summed), 1)
            return [holdings.pool.sum(f"channel {number}: {topic}", own) / count for number, own in enumerate(shares)]

        blocks = holdings.summable_channels(read)
        # The spread from a survey differs in its 16th digit, which a model in float64 would show.
        survey = None
        if isinstance(x, Deferred) and x.precision == "float32" and blocks is read:
            survey = x.inputs.survey(x.rows[:rows])
        sums = ((span, block.sum(axis=2, dtype=np.float64)) for span, block in blocks())
        centres = means("sum", [(slice(rows), survey.sums)] if survey else sums)
        holdings.pool.settle()
        if survey:
            variances = means("squares", [(slice(rows), survey.squares + size * (survey.sums / size - centres) ** 2)])
        else:
            column = np.array(centres)[:, None]
            variances = means("squares", ((span, np.square(block - column).sum(axis=2)) for span, block in blocks()))
        self.array_mean = centres  # only now, because deferred rows follow it as they are read
        self.array_spread = [usable_spread(*pair) or 1.0 for pair in zip(variances, centres, strict=True)]

    def normalize(self, x: NDArray[Any]) -> None:
        """Standardise a batch of arrays in place, if `fit_arrays` was called."""
        if self.array_mean:
            shape = (-1,) + (1,) * (x.ndim - 2)
            x -= np.reshape(self.array_mean, shape).astype(x.dtype)
            x /= np.reshape(self.array_spread, shape).astype(x.dtype)

    def fit_characters(self, texts: list[str], holdings: Holdings) -> None:
        """Fit the vocabulary of a next-character task to the training rows' texts."""
        own = holdings.characters(texts, self.shape[0])
        del own[UNKNOWN]
        counts = holdings.pool.categories("characters", own)
        commonest = sorted(counts, key=lambda character: (-counts[character], character))[:_MAX_CHARACTERS]
        self.characters = [START, UNKNOWN, *sorted(commonest)]

    def encode_characters(self, texts: list[str]) -> list[list[int]]:
        """Give each text's character indices, after the index that marks a start."""
        numbers = {character: number for number, character in enumerate(self.characters)}
        return [[numbers[START], *(numbers.get(character, numbers[UNKNOWN]) for character in text)] for text in texts]

    def encode_windows(self, texts: list[str]) -> tuple[Indices, Indices, Indices]:
        """Cut texts into windows. Gives the inputs, the targets, and the index of each window's text."""
        (window,) = self.shape
        counts = np.array([math.ceil(len(text) / window) for text in texts], np.int64)
        x, y = np.zeros(counts.sum() * window, np.int64), np.full(counts.sum() * window, IGNORED)
        for numbers, start in zip(self.encode_characters(texts), (np.cumsum(counts) - counts) * window, strict=True):
            span = slice(start, start + len(numbers) - 1)
            x[span], y[span] = numbers[:-1], numbers[1:]
        return x.reshape(-1, window), y.reshape(-1, window), np.repeat(np.arange(len(texts)), counts)
