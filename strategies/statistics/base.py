"""What the statistics share: every site takes part in every step, and the server reads only totals."""

import math
from abc import abstractmethod
from collections.abc import Generator, Mapping, Sequence
from typing import Any, TypeVar

import numpy as np
import torch
from numpy.typing import NDArray

from fedsim import Client, Floor, InputError, Part, Parts, Round, SettingError, Step, SteppedStrategy, Steps, Updates
from fedsim.clients.statistics.base import CONSENT, EDGES, IN_LIMBS, LIMBS, STEP, SUMS, Floats, Objection, SummingClient
from fedsim.toolkit.data import Feature, name_key
from fedsim.toolkit.options import listed, suggest

Found = TypeVar("Found")
Asking = Generator[Step, Updates, Found]
"""Some steps of a round, and what they find."""
Totals = dict[str, Floats]
Shapes = Mapping[str, tuple[int, ...]]

Z_95 = 1.959963984540054
_NAMED_AT_MOST = 8


class PooledStatistic(SteppedStrategy):
    """A method on a table's own columns, whose sites are `SummingClient`s."""

    pools_sums = True

    def defaults(self) -> dict[str, Any]:
        return {"data.normalize": False, "runtime.precision": "float64"}

    def setup(self, round: Round) -> None:
        if round.model is None or not all(feature.is_raw for feature in round.model.preparation.features):
            raise SettingError("data.normalize", "this method reads a table's columns as they are written. Remove it.")
        preparation = round.model.preparation
        if preparation.shape != [len(preparation.features)]:
            raise SettingError("data.source", "this method needs a table with named columns. Name one, such as a CSV.")

    def equip(self, client: Client, round: Round) -> None:
        assert isinstance(client, SummingClient)
        client.min_count, client.sends_in_the_clear = round.floor.min_count, round.sees_each_site

    def total(self, step: str, instruction: Parts, shapes: Shapes) -> Asking[Totals]:
        """One step, as `totals = yield from self.total(...)`. `shapes` names the sums that each site sends."""
        like = {name: torch.zeros(shape, dtype=torch.float64) for name, shape in shapes.items()}
        updates = yield Step({STEP: step} | instruction, {SUMS: Part(like, "sum", weighted=False)})
        return {name: total.numpy() for name, total in updates.part(SUMS).sum().items()}

    def require_consent(self, round: Round) -> Asking[None]:
        """Where the sums would travel in the clear, stop before any does if a site objects."""
        if not round.sees_each_site or round.floor.min_count == 1:
            return
        totals = yield from self.total(CONSENT, {}, {"objections": (len(round.clients), len(Objection))})
        for site, objection in np.argwhere(totals["objections"]).tolist():
            raise SettingError(
                "privacy.secure_sum",
                f"without it, site {round.clients[site]} does not send its sums, because "
                f"{list(Objection)[objection].value}. Set it to true or, for public data, privacy.min_count to 1.",
            )


class Analysis(PooledStatistic):
    """A statistic that uses every row and takes one round. Attributes that `setup` makes must have private names."""

    not_checkpointed = ("_*",)

    @abstractmethod
    def analyse(self, round: Round) -> Steps:
        """The steps of that round."""

    def defaults(self) -> dict[str, Any]:
        one_at_a_time = {"runtime.vectorize": False, "runtime.chunk": 1}  # a reply may be large
        return super().defaults() | {"rounds": 1, "data.test": 0} | one_at_a_time

    def setup(self, round: Round) -> None:
        super().setup(round)
        assert round.model
        self._preparation, self._features = round.model.preparation, round.model.preparation.features

    def total(self, step: str, instruction: Parts, shapes: Shapes) -> Asking[Totals]:
        """Sum exactly, so that a simulation's plain sums and a deployment's masked sums give the same bits."""
        if step == EDGES:  # counts are exact as they are
            return (yield from super().total(step, instruction, shapes))
        shapes = {name: (len(LIMBS), *shape) for name, shape in shapes.items()}
        totals = yield from super().total(step, instruction | {IN_LIMBS: True}, shapes)
        return {name: np.asarray(limbs.sum(axis=0)) for name, limbs in totals.items()}

    def require_time(self) -> str:
        """The column of follow-up times, for an analysis of survival."""
        if not self._preparation.follow_up:
            raise SettingError(
                "data.time",
                "a survival analysis needs follow-up times. Name their column here, and the event in data.label.",
            )
        return self._preparation.follow_up.time

    def steps(self, round: Round) -> Steps:
        change = yield from self.analyse(round)
        round.stop()
        return change


def column_named(features: Sequence[Feature], name: str, key: str) -> int:
    """The index of the column that the setting `key` names."""
    for index, feature in enumerate(features):
        if name_key(feature.name) == name_key(name):
            return index
    others = suggest(name, [feature.name for feature in features[:40]]) if features else "Name another."
    raise SettingError(
        key, f"{name!r} is no input column (the label, the site column and dropped columns are not). {others}"
    )


def is_nearly_constant(codes: Floats, rows: Floats, floor: Floor) -> NDArray[np.bool_]:
    """Whether a column's mean would count the few rows that differ from one of `CODES`."""
    return np.asarray((floor.are_rare((rows - codes).round()) & (codes > 0)).any(axis=0))


def require_events(rows: float, what: str, floor: Floor) -> None:
    if rows <= 0:
        raise InputError(
            f"data.label: the analysis needs rows with {what} and no missing value, and has none. Check the column."
        )
    if floor.min_count > max(rows, 1):
        raise InputError(
            f"data.label: the analysis needs {floor.min_count} rows with {what} and no missing value "
            "(privacy.min_count). Give more rows or, if the data is public, set that to 1."
        )


def runs_of(counts: Floats, least: int) -> list[int]:
    """The last index of each run of adjacent counts that reaches `least`. What is left over joins the last run."""
    ends, held = list[int](), 0.0
    for index in np.flatnonzero(counts).tolist():
        if (held := held + counts[index]) >= least:
            ends.append(index)
            held = 0.0
    if ends and held:
        ends[-1] = int(np.flatnonzero(counts)[-1])
    return ends


def quoted(names: Sequence[str]) -> str:
    """List the first few names in quotes, for a message."""
    return listed([repr(name) for name in names], _NAMED_AT_MOST)


def in_digits(value: float | None, size: float | None = None) -> str:
    """Format a value to the third significant digit of `size`, or by default of the value itself."""
    if value is None or not math.isfinite(value):
        return "n/a"
    size = abs(value) if not size or not math.isfinite(size) else size
    if not 1e-5 <= size < 1e9 or abs(value) >= 1e9:
        return f"{value:.3g}"
    return f"{value:z,.{max(2 - math.floor(math.log10(size)), 0)}f}"


def p_value_text(p: float | None) -> str:
    return "n/a" if p is None else "<0.001" if p < 0.001 else f"{p:.3f}"
