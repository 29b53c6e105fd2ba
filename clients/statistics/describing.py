"""A site's summaries of its columns, for Table 1."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from fedsim import ClientData, Floor, Parts, Preprocessor
from fedsim.clients.statistics import suppression
from fedsim.clients.statistics.base import Floats, Summing, SummingClient, Sums, count_codes, in_groups, quantiles

TOTALS, STATUS, OWN = "totals", "status", "own"
EMPTY, RARE, ENOUGH = range(3)
"""What a site says of one of its own cells, before it is asked for any."""
QUARTILES = 0.25, 0.5, 0.75
PRESENT, MISSING, UNNAMED = "(Present)", "(Missing)", "(Too rare to name)"
"""The cells beside a column's own categories."""
GROUPS_FOR_QUARTILES = 3
_MOST_OUTCOMES = 20


@dataclass(frozen=True)
class Variable:
    name: str
    kind: str
    cells: list[str]
    """What its rows are counted as. The last is for missing values."""

    @property
    def is_number(self) -> bool:
        return self.kind != "categorical"


def variables_of(preparation: Preprocessor) -> list[Variable]:
    """The inputs, then any follow-up time, then any label."""

    def variable(name: str, kind: str, levels: list[str]) -> Variable:
        return Variable(name, kind, [*levels, UNNAMED, MISSING] if kind == "categorical" else [PRESENT, MISSING])

    found = [variable(feature.name, feature.kind, feature.categories) for feature in preparation.features]
    if preparation.follow_up:
        found.append(variable(preparation.follow_up.time, "numeric", []))
    if preparation.task != "none":
        classes = _classes(preparation)
        found.append(variable(str(preparation.label), "categorical" if classes else "numeric", classes))
    return found


def outcomes_of(preparation: Preprocessor) -> list[str]:
    """The groups that Table 1 has a column for, beside the sites."""
    return classes if len(classes := _classes(preparation)) <= _MOST_OUTCOMES else []


def _classes(preparation: Preprocessor) -> list[str]:
    return ["censored", "event"] if preparation.task == "survival" else list(map(str, preparation.classes))


def values_of(variable: int, group: int) -> str:
    """A variable's values by group. Group 0 is all the rows, and the outcomes follow."""
    return f"{variable}/{group}"


class DescribingClient(SummingClient):
    default_model = "none"
    reply_description = (
        "for each column, overall and by outcome, its counts, histograms, sums and sums of squares; and this site's "
        "own counts, means, standard deviations and quartiles, which secure aggregation does not hide"
    )

    def setup(self) -> None:
        self._variables, self._outcomes = variables_of(self.model.preparation), outcomes_of(self.model.preparation)

    def steps(self) -> Mapping[str, Summing]:
        return {**super().steps(), TOTALS: self.totals, STATUS: self.status, OWN: self.own}

    def columns_to_bin(self, data: ClientData) -> Mapping[str, Floats]:
        """In the clear, all the rows are made of the outcomes' own groups, or else the outcomes have no histograms."""
        floor, columns = self.floor_of_sums(data), dict[str, Floats]()
        for index, groups in enumerate(self._groups(data)):
            if self._variables[index].is_number:
                own = [in_groups(values, floor, self._summary_of(index)) for values in groups]
                if floor.min_count > 1 and len(own) > 1:
                    is_whole = sum(map(len, own[1:])) == len(own[0])
                    own = [np.concatenate(own[1:]), *own[1:]] if is_whole else [own[0], *(own[0][:0] for _ in own[1:])]
                columns |= {values_of(index, group): values for group, values in enumerate(own)}
        return columns

    def totals(self, instruction: Parts, data: ClientData) -> Sums:
        """For all the rows and each outcome. What is withheld is flagged, and the server then shows no total for it."""
        floor, sums = self.floor_of_sums(data), Sums()
        for index, groups in enumerate(self._groups(data)):
            counts = np.array([self._count(index, values) for values in groups])
            is_hidden = suppression.with_totals(counts, floor) if floor.min_count > 1 else counts < 0
            if is_hidden.any():
                floor.withhold(f"some counts of column {self._variables[index].name!r}")
            sums |= {f"{index}/counts": np.where(is_hidden, 0, counts), f"{index}/hidden counts": is_hidden}
            if self._variables[index].is_number:
                centre, scale = instruction["scaling"][str(index)]
                is_telling = np.array([self._status(index, values, floor) == RARE for values in groups])
                is_telling[1:] = is_telling.any()  # or all the rows less one outcome would give the other
                moments = np.array([_moments((values - centre) / scale, floor) for values in groups])
                if floor.min_count > 1 and not is_telling.any() and len(groups) > 1:
                    moments[0] = moments[1:].sum(axis=0)
                sums[f"{index}/moments"] = np.where(is_telling[:, None], 0, moments)
                sums[f"{index}/hidden moments"] = is_telling
                sums[f"{index}/codes"] = np.array([count_codes(values, floor) for values in groups])
        return sums

    def status(self, instruction: Parts, data: ClientData) -> Sums:
        floor, variables = self.own_floor(data), enumerate(self._groups(data))
        return {
            str(index): _in_own_row(self._statuses(index, values, floor), data) for index, (values, *_) in variables
        }

    def own(self, instruction: Parts, data: ClientData) -> Sums:
        """This site's column of Table 1: the cells that it is asked for, and then the mean, SD and quartiles."""
        floor, sums = self.own_floor(data), {}
        for index, (values, *_) in enumerate(self._groups(data)):
            statuses = self._statuses(index, values, floor)
            is_sent = instruction["shown"][str(index)].numpy()[data.place] * (statuses == ENOUGH) > 0
            if (statuses == RARE).any():
                floor.withhold(f"some of its own cells for column {self._variables[index].name!r}")
            summary = np.zeros(3 + len(QUARTILES))
            if is_sent[-1]:
                centre, scale = instruction["scaling"][str(index)]
                summary = _summary((np.sort(values[~np.isnan(values)]) - centre) / scale, floor.min_count)
            sums[str(index)] = _in_own_row(np.append(self._count(index, values) * is_sent[:-1], summary), data)
        return sums

    def _groups(self, data: ClientData) -> list[list[Floats]]:
        """For each variable, its values in all the rows and in those of each outcome."""
        y = data.train.y.double().numpy().reshape(data.train_rows, -1)
        inputs = data.train.x.double().numpy().T[: len(self.model.preparation.features)]
        members = [y[:, -1] == outcome for outcome in range(len(self._outcomes))]
        return [[values, *(values[own] for own in members)] for values in [*inputs, *y.T][: len(self._variables)]]

    def _count(self, index: int, values: Floats) -> Floats:
        variable = self._variables[index]
        size = len(variable.cells)
        known = np.zeros(len(values)) if variable.is_number else np.where(values < 0, size - 2, values)
        return np.bincount(np.where(np.isnan(values), size - 1, known).astype(np.int64), minlength=size).astype(float)

    def _statuses(self, index: int, values: Floats, floor: Floor) -> Floats:
        """Give the status of each of this site's cells, and then that of its mean."""
        counts = self._count(index, values)
        cells = np.where(floor.are_rare(counts) | (len(values) < floor.min_count), RARE, ENOUGH * (counts > 0))
        return np.append(cells, self._status(index, values, floor) if self._variables[index].is_number else EMPTY)

    def _status(self, index: int, values: Floats, floor: Floor) -> int:
        """Say whether the mean of these values is empty, too revealing, or safe to send."""
        known = values[~np.isnan(values)]
        if len(known) and (len(known) < floor.min_count or len(floor.standing_out(known))):
            floor.withhold(self._summary_of(index))
            return RARE
        return ENOUGH if len(known) else EMPTY

    def _summary_of(self, index: int) -> str:
        return f"a summary of column {self._variables[index].name!r}"


def _moments(values: Floats, floor: Floor) -> Floats:
    """The count, the sum and the sum of squares. Missing values that number under the floor are hidden."""
    known = values[~np.isnan(values)]
    moments = np.array([len(known), known.sum(), np.square(known).sum()])
    return moments * len(values) / len(known) if len(known) and len(values) - len(known) < floor.min_count else moments


def _summary(ordered: Floats, least: int) -> Floats:
    """The mean, the standard deviation or -1, whether there are quartiles, and those."""
    has_quartiles = least == 1 or len(ordered) >= GROUPS_FOR_QUARTILES * least
    quartiles = quantiles(lambda ranks: ordered[ranks.astype(np.int64)], len(ordered), QUARTILES, least)
    spread = ordered.std(ddof=1) if len(ordered) > 1 else -1
    return np.array([ordered.mean(), spread, has_quartiles, *(quartiles * has_quartiles)])


def _in_own_row(values: Floats, data: ClientData) -> Floats:
    return np.outer(np.arange(data.population) == data.place, values)
