"""The terms of a regression: which inputs get a coefficient, and what they are called."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from fedsim import SettingError
from fedsim.clients.statistics.base import Floats
from fedsim.clients.statistics.linear_model import inputs_of
from fedsim.strategies.statistics.base import column_named, quoted
from fedsim.toolkit.data import Feature, value_key
from fedsim.toolkit.options import suggest

_MOST_INPUTS = 1000


@dataclass(frozen=True)
class Term:
    input: int
    name: str
    reference: str | None
    """The category that it is set against."""


class Inputs:
    """A table's columns of numbers, and the categories of its others."""

    def __init__(self, features: Sequence[Feature], references: Mapping[str, str]) -> None:
        self.features, self.all = features, inputs_of(features)
        if len(self.all) > _MOST_INPUTS:
            widest = max(features, key=lambda feature: len(feature.categories))
            raise SettingError(
                "data.drop",
                f"the columns make {len(self.all):,} terms, and a regression takes {_MOST_INPUTS:,}. Column "
                f"{widest.name!r} makes {max(len(widest.categories), 1):,}. Drop some, or list a few in data.keep.",
            )
        if not features:
            raise SettingError("data.keep", "a regression needs at least one input column. Name some.")
        if empty := [feature.name for feature in features if feature.kind == "categorical" and not feature.categories]:
            problem = f"no site may name a category of {quoted(empty)}, as all are under privacy.min_count. Drop it."
            raise SettingError("data.drop", problem)
        self.columns = np.array([each.column for each in self.all])
        self.is_level = np.array([each.level is not None for each in self.all])
        # They only keep the sums in range. They are rounded, because secure aggregation changes their last digits.
        means, spreads = np.array([(features[column].mean, features[column].spread or 1) for column in self.columns]).T
        self.scales: Floats = np.where(self.is_level, 1.0, 2 ** np.log2(spreads).round())
        self.centres: Floats = np.where(self.is_level, 0.0, self.scales * (means / self.scales + 0.1).round())
        self._references = [self._reference(name, level) for name, level in references.items()]

    def number(self, name: str | None, key: str) -> int | None:
        """The input of a column of numbers."""
        if name is None:
            return None
        if self.features[column := column_named(self.features, name, key)].kind != "numeric":
            raise SettingError(key, f"column {name!r} does not hold numbers. Name another.")
        return int(self.columns.searchsorted(column))

    def name(self, input: int) -> str:
        feature = self.features[self.columns[input]]
        return f"{feature.name}={self._category(input)}" if self.is_level[input] else feature.name

    def column_names(self, inputs: Iterable[int]) -> list[str]:
        return list(dict.fromkeys(self.features[self.columns[input]].name for input in inputs))

    def terms(self, usable: Sequence[int]) -> list[Term]:
        """Each of these inputs but the reference of each column, which by default is its first category."""
        for input in self._references:
            if input not in usable:
                problem = (
                    f"no row, or fewer than privacy.min_count, has {self.name(input)} and no missing value. Name "
                    "another."
                )
                raise SettingError("strategy.reference", problem)
        levels = [input for input in usable if self.is_level[input]]
        references = {self.columns[input]: input for input in (*reversed(levels), *self._references)}
        return [
            Term(input, self.name(input), None if reference is None else self._category(reference))
            for input in usable
            if input != (reference := references.get(self.columns[input]))
        ]

    def _category(self, input: int) -> str:
        column, level = self.all[input]
        return self.features[column].categories[level or 0]

    def _reference(self, name: str, level: str) -> int:
        key = "strategy.reference"
        feature = self.features[column := column_named(self.features, name, key)]
        if feature.kind != "categorical":
            raise SettingError(key, f"column {name!r} holds numbers. List it under data.categorical too.")
        for spelling in (level, value_key(level)):
            if spelling in feature.categories:
                return int(self.columns.searchsorted(column)) + feature.categories.index(spelling)
        raise SettingError(key, f"column {name!r} has no category {level!r}. {suggest(level, feature.categories[:40])}")
