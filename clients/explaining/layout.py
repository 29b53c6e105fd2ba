"""Which of a model's inputs make up each feature that a reader would name."""

import math

import numpy as np
import torch
from torch import Tensor

from fedsim import Floor, Preprocessor
from fedsim.clients.explaining.tables import Array, Inputs
from fedsim.toolkit.data import Feature

_MOST_CHANNELS = 4
_MOST_SQUARES = 32
"""The most squares along an image's side. With more, the few that each site uploads would seldom coincide."""
_MOST_SHUFFLED = 256
"""Each column costs a pass through the model in every round."""


class Layout:
    """A feature is a table's column, one hashed input of a text column, a pixel, or an entry of any other array."""

    def __init__(self, preparation: Preprocessor) -> None:
        shape = preparation.shape
        self.classes = [str(label) for label in preparation.classes or [preparation.label]]
        """A regression has one row, named after its target."""
        self.is_regression = not preparation.classes
        self.focus = 0 if self.is_regression else preparation.positive
        """The row that signs refer to: the positive label's, or a regression's only one."""
        self.class_order = sorted(range(len(self.classes)), key=lambda row: row != self.focus)
        self.unit = preparation.target_spread if self.is_regression else 1.0
        """What turns a move of the model's output into the target's own unit."""
        is_image = len(shape) == 3 and shape[0] <= _MOST_CHANNELS
        self.square = -(-max(shape[1:]) // _MOST_SQUARES) if is_image else 1
        """The side of the squares of pixels that are one feature each."""
        self.image = (-(-shape[1] // self.square), -(-shape[2] // self.square)) if is_image else None
        self.columns: dict[int, Feature] = {}
        """The table's columns that are one feature each."""
        self.texts: dict[str, range] = {}
        """The features of each text column."""
        self._shape = shape
        widths: list[int] = []
        for column in preparation.features:
            if column.kind == "text":
                self.texts[column.name] = range(len(widths), len(widths) + column.width)
                widths += [1] * column.width
            else:
                self.columns[len(widths)] = column
                widths.append(column.width)
        self.count = len(widths) or math.prod(self.image or shape)
        self._widths = np.array(widths or [1] * self.count)
        self._starts = np.cumsum(self._widths) - self._widths
        self._feature_of = np.repeat(np.arange(self.count), self._widths)
        if self.image:
            _, down, across = np.indices(shape, sparse=True)
            squares = down // self.square * self.image[1] + across // self.square
            self._feature_of = np.broadcast_to(squares, shape).ravel()
        self.is_word = np.zeros(self.count, bool)
        for features in self.texts.values():
            self.is_word[features] = True
        self.is_ordered = np.ones(self.count, bool)
        """Whether a feature has a higher and a lower value, which a category has not."""
        self.is_ordered[[feature for feature, column in self.columns.items() if column.kind == "categorical"]] = False

    @property
    def is_column(self) -> Array:
        """Whether a feature is a table's column or an array's entry, and so neither a word nor a pixel."""
        return ~self.is_word & (self.image is None)

    @property
    def shuffled(self) -> list[int]:
        """The features that can be measured on the model itself in every round: the columns, unless they are many."""
        columns: list[int] = np.flatnonzero(self.is_column).tolist()
        return columns if len(columns) <= _MOST_SHUFFLED else []

    @property
    def is_all_shuffled(self) -> bool:
        return len(self.shuffled) == self.count

    def inputs_of(self, column: int) -> slice:
        return slice(self._starts[column], self._starts[column] + self._widths[column])

    def replacing(self, x: Tensor, column: int, values: Tensor) -> Tensor:
        """The rows with one column's inputs replaced."""
        inputs = x.flatten(1).clone()
        inputs[:, self.inputs_of(column)] = values.to(x.dtype)
        return inputs.reshape(x.shape)

    def inputs(self, x: Tensor, least_rows: int = 1) -> Inputs:
        """What a surrogate sees of some rows."""
        return x.flatten(1).numpy()

    def without_exceptions(self, x: Tensor, floor: Floor) -> Tensor:
        """The rows, with every input that differs in only a few of them made constant.

        Its importance would show that the site has a row with that word or category, or that row's value.
        """
        if floor.min_count == 1:
            return x
        inputs = x.flatten(1)
        usual = inputs.median(dim=0).values
        differing = (inputs != usual).sum(dim=0).numpy()
        for features in self.texts.values():  # copies of one text are no crowd to hide in
            words = slice(self._starts[features.start], self._starts[features.start] + len(features))
            distinct = (inputs[:, words].unique(dim=0) != 0).sum(dim=0).numpy()
            usual[words], differing[words] = 0, distinct
        is_rare = floor.are_rare(differing)
        if is_rare.any():
            floor.withhold("the importance of a rare word or value")
        is_shared = torch.from_numpy(len(x) - differing >= floor.min_count)  # or the median is itself a few rows' value
        return torch.where(torch.from_numpy(is_rare), usual * is_shared, inputs).reshape(x.shape)

    def keeping(self, x: Tensor, kept: Array) -> Tensor:
        """The rows with only the features that `kept` marks for each. The others are zero."""
        return x * torch.from_numpy(kept[:, self._feature_of]).reshape(x.shape)

    def total(self, values: Array) -> Array:
        """(rows, inputs) summed to (rows, features)."""
        if values.shape[1] == self.count:
            return values
        return np.stack([np.bincount(self._feature_of, row) for row in values])

    def magnitudes(self, x: Tensor) -> Array:
        """|x| by feature. A category that is set has 1."""
        lengths: Array = np.sqrt(self.total(np.square(self.inputs(x), dtype=np.float64)))
        return lengths

    def importances(self, weights: Array, x: Tensor) -> Array:
        """|W| by feature, from a linear model's (classes, inputs).

        A sum would favour columns of many categories. So a column of several inputs gets the standard deviation of
        its term over the rows `x`, which is what |w| is for a standardised number.
        """
        sizes = self.total(np.abs(weights, dtype=np.float64))
        for feature in np.flatnonzero(self._widths > 1).tolist():
            inputs = self.inputs_of(feature)
            sizes[:, feature] = (x[:, inputs].numpy() @ weights[:, inputs].T).std(axis=0)
        return sizes

    def directions(self, weights: Array) -> Array:
        """1 where a higher value favours a class, -1 where a lower one does, and 0 for categories."""
        slopes = self.total(weights) if self.image else weights[:, self._starts]
        signs: Array = ((slopes > 0).astype(np.int8) - (slopes < 0)) * self.is_ordered
        return signs

    def signs(self, x: Tensor) -> Array:
        """Whether each feature of each row lies above or below zero."""
        return self.directions(self.inputs(x))

    def effect(self, row: int, sign: float) -> str:
        """What a signed effect on one class's score, or on a regression's output, means."""
        verbs = ("raises", "lowers") if self.is_regression else ("for", "against")
        return f"{verbs[bool(sign < 0)]} {self.classes[row]}"

    def word(self, feature: int) -> str | None:
        """The word of a feature, where no site has to reveal it."""
        return None

    def name(self, feature: int, word: str | None = None) -> str:
        if feature in self.columns:
            return self.columns[feature].name
        for column, features in self.texts.items():
            if feature in features:
                if word is None:
                    return f"{column} #{feature - features.start}"
                return word if len(self.texts) + len(self.columns) == 1 else f"{column}: {word}"
        if self.image:
            return "row {} col {}".format(*(self.square * index for index in divmod(feature, self.image[1])))
        return f"x[{' '.join(map(str, np.unravel_index(feature, self._shape)))}]"
