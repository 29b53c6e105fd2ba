"""The detailed sums of a final model, on all the test rows and on each subgroup, and what the floor leaves of them."""

import copy
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from fedsim.common.floor import Floor, separable_groups
from fedsim.common.parts import Weights
from fedsim.core.scores import Scores
from fedsim.data.federated import Rows
from fedsim.data.indices import Indices
from fedsim.tasks import CALIBRATION, Statistics, SummedTask

ALL = -1
"""In place of a subgroup's number."""
ROWS = "test rows"
"""Beside the task's own statistics, which need not show how many rows they have."""
Sums = dict[int, Statistics]
_ADMITS_NOTHING = Floor(10**12)


@dataclass(frozen=True)
class Validator:
    """The subgroups are numbered through all their columns. `row_groups` has each row's group in each column."""

    task: SummedTask
    subgroups: dict[str, list[str]]

    @cached_property
    def names(self) -> list[tuple[str, str]]:
        return [(column, name) for column, names in self.subgroups.items() for name in names]

    @property
    def is_needed(self) -> bool:
        return bool(self.subgroups) or type(self.task).estimates is not SummedTask.estimates

    def blank(self) -> Sums:
        return {number: self._detailed(number, self.task.no_statistics(), 0) for number in range(ALL, len(self.names))}

    def sums(
        self,
        score: Callable[[Rows], dict[str, float]],
        rows: Rows,
        row_groups: Indices,
        known: Statistics | None = None,
    ) -> Sums:
        """`known` are the statistics of all the rows. There are no sums where the metrics are not the task's own."""
        found: Sums = {ALL: self._detailed(ALL, known, len(rows))} if known else {}
        for number in range(0 if known else ALL, len(self.names)):
            own = rows if number == ALL else rows.select(np.flatnonzero(self._members(row_groups, number)))
            if len(own):
                if not isinstance(scores := score(own), Scores) or not scores.test_statistics:
                    return {}
                found[number] = self._detailed(number, scores.test_statistics, len(own))
        return found

    def with_safe_subgroups(self, sums: Sums, targets: Tensor, row_groups: Indices, floor: Floor) -> Sums:
        """Without the subgroups that are too small, or that would leave too few rows when subtracted from others.

        One that would so give away a few rows of some label keeps only the sums that no label divides.
        """
        if not self.subgroups or not sums:
            return sums
        cells, cell_of_row = np.unique(row_groups, axis=0, return_inverse=True)

        def separable(numbers: list[int], sets: list[tuple[NDArray[np.bool_], int]]) -> list[int]:
            sizes = [(np.bincount(cell_of_row.ravel(), rows, len(cells)), fewest) for rows, fewest in sets]
            return [numbers[index] for index in separable_groups([self._members(cells, n) for n in numbers], sizes)]

        candidates = [number for own in self._candidates(targets, row_groups, floor) for number in own]
        told = separable(candidates, [(np.ones(len(row_groups), bool), floor.min_count)])
        for column in range(len(self.subgroups)):
            while (own := [number for number in told if self._located(number)[0] == column]) and self._is_telling(
                targets, ~np.any([self._members(row_groups, number) for number in own], axis=0), floor
            ):
                told.remove(own[-1])
        whole = separable(told, self.task.sensitive_rows(targets, floor))
        if len(whole) < len(candidates) or len(told) < sum(len(np.unique(own)) for own in row_groups.T):
            floor.withhold("some of its metrics by subgroup")
        return {ALL: sums[ALL]} | {
            number: sums[number] if number in whole else self.disclosable(sums[number], _ADMITS_NOTHING)
            for number in told
        }

    def disclosable(self, statistics: Statistics, floor: Floor) -> Statistics:
        return self.task.disclosable(statistics, floor) | {ROWS: statistics[ROWS]}

    def packed(self, sums: Sums) -> Weights:
        """As one part of a reply, with zeros for what is missing."""
        return {f"{n}/{name}": tensor for n, own in (self.blank() | sums).items() for name, tensor in own.items()}

    @staticmethod
    def unpacked(part: Weights) -> Sums:
        sums: Sums = {}
        for key, tensor in part.items():
            number, _, name = key.partition("/")
            sums.setdefault(int(number), {})[name] = tensor
        return sums

    def _detailed(self, number: int, statistics: Statistics, rows: int) -> Statistics:
        detailed = copy.copy(self.task.detailed(statistics))
        detailed[ROWS] = torch.tensor(rows, dtype=torch.float64)
        if number != ALL:
            detailed.pop(CALIBRATION, None)
        return detailed

    def _located(self, number: int) -> tuple[int, int]:
        column, name = self.names[number]
        return list(self.subgroups).index(column), self.subgroups[column].index(name)

    def _members(self, row_groups: Indices, number: int) -> NDArray[np.bool_]:
        column, group = self._located(number)
        return np.asarray(row_groups[:, column] == group)

    def _candidates(self, targets: Tensor, row_groups: Indices, floor: Floor) -> Iterator[list[int]]:
        """Each column's groups, the largest first."""
        first = 0
        for names, own in zip(self.subgroups.values(), row_groups.T, strict=True):
            sizes = np.bincount(own, minlength=len(names))
            groups = np.argsort(-sizes, kind="stable")[: np.count_nonzero(sizes)].tolist()
            yield [first + group for group in groups if not self._is_telling(targets, own == group, floor)]
            first += len(names)

    def _is_telling(self, targets: Tensor, rows: NDArray[np.bool_], floor: Floor) -> bool:
        return bool(rows.any()) and self.task.has_telling_target(targets[np.flatnonzero(rows)], floor)
