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
    """What a table's rows give for settings that the scenario leaves out."""

    lr: Annotated[float, Field(gt=0, le=1)]
    head_bias: list[FiniteFloat] | None = None


class Preprocessor(BaseModel):
    task: str
    shape: list[int]
    """Of one row's inputs."""
    label: str | None = None
    classes: list[Any] = []
    positive: int | None = None
    class_weights: list[float] | None = None
    target_mean: float = 0.0
    target_spread: float = 1.0
    features: list[Feature] = []
    """A table's columns."""
    array_mean: list[float] = []
    """Of each channel or vector entry, where arrays are normalised."""
    array_spread: list[float] = []
    pixels: Pixels | None = None
    """Only images have it, and not those of a run that format 1 stored."""
    text: str | None = None
    """The column of a next-character task."""
    characters: list[str] = []
    tokenized: list[str] = []
    """The columns that a model's own tokenizer reads."""
    has_messages: bool = False
    """Whether that is one column of dialogues."""
    format_1_day: str | None = None
    """The day on which a language model's run began, if format 1 stored it. Its chat template read the clock."""
    truncated_rows: int = 0
    rows_per_client: float = 0.0
    """The mean number of training rows."""
    targets: Targets | None = None
    follow_up: FollowUp | None = None
    form: BatchForm | None = None
    """Where the model gets the user's own tensors, or the task is the user's."""
    is_raw: bool = False
    """Whether arrays keep their own types and shapes."""
    metrics: list[str] = []
    """Those of the user's task."""
    has_rows: bool = True
    """False where each client loads data of its own, and one blank row stands for it."""
    subgroups: dict[str, list[str]] = {}
    """By a column of `evaluate.subgroups`, the names of its groups."""

    @property
    def positive_label(self) -> Any:
        return None if self.positive is None else self.classes[self.positive]

    @model_serializer(mode="wrap")
    def _stored(self, dump: SerializerFunctionWrapHandler) -> dict[str, Any]:
        """What few runs need is stored only by those."""
        rare = {name: type(self).model_fields[name].default for name in _RARE}
        return {key: value for key, value in dump(self).items() if key not in rare or value != rare[key]}

    def make_task(self) -> SummedTask:
        kind = resolve_name(tasks.REGISTRY[self.task].target)
        task: SummedTask = kind(**{name: getattr(self, name) for name in inspect.signature(kind).parameters})
        return task

    def encode_features(
        self, table: Table, rows: Indices, dtype: DTypeLike, withheld: Mapping[str, Indices] | None = None
    ) -> NDArray[Any]:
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
        """The inputs, and how many rows were cut."""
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
        """`x` begins with the rows of `holdings`, in that order."""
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
        if self.array_mean:
            shape = (-1,) + (1,) * (x.ndim - 2)
            x -= np.reshape(self.array_mean, shape).astype(x.dtype)
            x /= np.reshape(self.array_spread, shape).astype(x.dtype)

    def fit_characters(self, texts: list[str], holdings: Holdings) -> None:
        own = holdings.characters(texts, self.shape[0])
        del own[UNKNOWN]
        counts = holdings.pool.categories("characters", own)
        commonest = sorted(counts, key=lambda character: (-counts[character], character))[:_MAX_CHARACTERS]
        self.characters = [START, UNKNOWN, *sorted(commonest)]

    def encode_characters(self, texts: list[str]) -> list[list[int]]:
        """Each text's character numbers, after the number that marks a start."""
        numbers = {character: number for number, character in enumerate(self.characters)}
        return [[numbers[START], *(numbers.get(character, numbers[UNKNOWN]) for character in text)] for text in texts]

    def encode_windows(self, texts: list[str]) -> tuple[Indices, Indices, Indices]:
        """Inputs and targets for consecutive windows of each text, and the text that each window is from."""
        (window,) = self.shape
        counts = np.array([math.ceil(len(text) / window) for text in texts], np.int64)
        x, y = np.zeros(counts.sum() * window, np.int64), np.full(counts.sum() * window, IGNORED)
        for numbers, start in zip(self.encode_characters(texts), (np.cumsum(counts) - counts) * window, strict=True):
            span = slice(start, start + len(numbers) - 1)
            x[span], y[span] = numbers[:-1], numbers[1:]
        return x.reshape(-1, window), y.reshape(-1, window), np.repeat(np.arange(len(texts)), counts)
