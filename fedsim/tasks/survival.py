"""The time to an event, where some rows leave the study without it. A row's targets are its time and its event."""

from abc import abstractmethod
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import binary_cross_entropy_with_logits, logsigmoid

from fedsim.common.floor import Floor
from fedsim.tasks import FollowUp, Statistics, SummedTask
from fedsim.tasks.concordance import pairs_of_rows
from fedsim.tasks.intervals import Estimate, on_logit_scale


class _Scored(dict[str, Tensor]):
    """Statistics with the rows that are still to be added. Pairs and risk sets reach across the batches."""

    def __init__(self, sums: Statistics) -> None:
        super().__init__(sums)
        self.waiting: list[tuple[Tensor, Tensor]] = []
        self.products = torch.zeros(2, 2, dtype=torch.float64)
        """Over the rows, those of a row's concordant and comparable pairs with each other."""


class Survival(SummedTask):
    """Rows are compared with those that are scored with them. So summed statistics count the pairs within a client."""

    main_metric = "c_index"
    metrics_by_label = ("c_index",)
    rare_label_note = "The c_index leaves out {sites}, where too few test rows have the event or too few lack it."
    scores_rows_together = True

    @abstractmethod
    def risk(self, outputs: Tensor) -> Tensor:
        """For each row, a number that is higher where the event is expected sooner."""

    def no_statistics(self) -> Statistics:
        """`totals` has the rows, their events and their loss, and `pairs` the concordant and the comparable ones."""
        return _Scored({"totals": torch.zeros(3, dtype=torch.float64), "pairs": torch.zeros(2, dtype=torch.float64)})

    def count(self, outputs: Tensor, targets: Tensor, statistics: Statistics) -> None:
        assert isinstance(statistics, _Scored)
        statistics.waiting.append((outputs.detach().double(), targets))

    def metrics_from(self, statistics: Statistics) -> dict[str, float]:
        if isinstance(statistics, _Scored) and statistics.waiting:
            outputs, targets = map(torch.cat, zip(*statistics.waiting, strict=True))
            statistics.waiting.clear()
            time, event = targets.numpy().T
            pairs = torch.from_numpy(np.stack(pairs_of_rows(time, event, self.risk(outputs).nan_to_num(0).numpy())))
            totals = len(targets), targets[:, 1].sum(), self.criterion(outputs, targets).sum()
            statistics["totals"] += outputs.new_tensor(totals)
            statistics["pairs"] += pairs.sum(dim=1) / 2
            statistics.products += pairs @ pairs.T
        (rows, _, loss), (concordant, comparable) = statistics["totals"].tolist(), statistics["pairs"].tolist()
        metrics = {"c_index": concordant / comparable} if comparable else {}
        return metrics | {"loss": loss / rows} if rows else {}

    def detailed(self, statistics: Statistics) -> Statistics:
        assert isinstance(statistics, _Scored)
        return statistics | {"products": statistics.products}

    def estimates(self, statistics: Statistics) -> dict[str, Estimate]:
        """The variance is the infinitesimal jackknife's: the sum of the squares of each row's influence."""
        concordant, comparable = statistics["pairs"].tolist()
        if not comparable:
            return {}
        influence = np.array([1, -concordant / comparable]) / comparable
        variance = influence @ statistics["products"].numpy() @ influence
        return {"c_index": on_logit_scale(concordant / comparable, float(variance))}

    def predictions(self, outputs: Tensor) -> dict[str, Any]:
        return {name: values.numpy() for name, values in self.columns(outputs.double()).items()}

    def columns(self, outputs: Tensor) -> dict[str, Tensor]:
        return {"risk": self.risk(outputs)}

    def disclosable(self, statistics: Statistics, floor: Floor) -> Statistics:
        """The number of events always stays at the site, since no metric needs it."""
        totals, has_rare = statistics["totals"], _has_rare(statistics, floor)
        of_pairs = {name: statistics[name] * (not has_rare) for name in ("pairs", "products") if name in statistics}
        return {"totals": totals * totals.new_tensor([1, 0, 1])} | of_pairs

    def metrics_to_withhold(self, labels: Tensor, statistics: Statistics, floor: Floor) -> tuple[str, ...]:
        return ("c_index",) if _has_rare(statistics, floor) else ()

    def sensitive_rows(self, targets: Tensor, floor: Floor) -> list[tuple[Any, int]]:
        return [(targets[:, 1].numpy() == event, floor.min_count) for event in (0, 1)]


def _has_rare(statistics: Statistics, floor: Floor) -> bool:
    """The pairs of a few events, or those that a few censored rows lack, would show where those rows rank."""
    rows, events, _ = statistics["totals"].tolist()
    return bool(floor.are_rare(np.array([events, rows - events])).any())


class Cox(Survival):
    """One output, the log relative hazard. The loss is Cox's negative log partial likelihood, with Breslow's ties."""

    outputs = 1
    mixes_rows = True

    def misfit(self, outputs: Tensor, x: Tensor) -> str | None:
        return None if outputs.shape in ((len(x),), (len(x), 1)) else f"one risk for each row: shape ({len(x)}, 1)"

    def risk(self, outputs: Tensor) -> Tensor:
        return outputs.reshape(-1)

    def criterion(self, outputs: Tensor, targets: Tensor) -> Tensor:
        """An event's risk set is the rows given here that were followed for at least as long."""
        time, event = targets.unbind(-1)
        risk, (earliness, order) = outputs.reshape(time.shape), (-time).sort(dim=-1, stable=True)
        last_at_risk = torch.searchsorted(earliness, (-time).contiguous(), right=True) - 1
        totals = risk.gather(-1, order).logcumsumexp(-1).gather(-1, last_at_risk)
        return (totals - risk) * event.to(risk.dtype)

    def criterion_and_gradient(self, outputs: Tensor, targets: Tensor, scale: Tensor) -> tuple[Tensor, Tensor]:
        padding = targets.new_tensor([-1, 0])  # censored before time began, and so in nobody's risk set
        targets = torch.where(scale.to(targets.device)[..., None] != 0, targets, padding)
        losses = self.criterion(outputs := outputs.detach().requires_grad_(), targets)
        return losses.detach(), torch.autograd.grad((losses * scale.to(losses)).sum(), outputs)[0]


class DiscreteTime(Survival):
    """For each interval of time, the log-odds of the event in it for a row that reaches it.

    The loss is the negative log likelihood of Nnet-survival (Gensheimer and Narasimhan 2019, arXiv:1805.00917). A row
    that is censored in the second half of an interval counts as having survived it.
    """

    def __init__(self, ends: list[float]) -> None:
        self.outputs, self._ends = len(ends), ends

    def misfit(self, outputs: Tensor, x: Tensor) -> str | None:
        wanted = len(x), self.outputs
        return None if outputs.shape == wanted else f"one logit for each of data.intervals: shape {wanted}"

    def criterion(self, outputs: Tensor, targets: Tensor) -> Tensor:
        time, has_event = targets[:, :1], targets[:, 1:] > 0
        ends, starts = (torch.tensor(edges).to(time) for edges in (self._edges[1:], self._edges[:-1]))
        is_reached = (time > starts) | (starts == 0)
        is_counted = torch.where(has_event, is_reached, time >= (starts + ends) / 2)
        has_it_there = (has_event & (time <= ends)).to(outputs.dtype)
        return (binary_cross_entropy_with_logits(outputs, has_it_there, reduction="none") * is_counted).sum(dim=1)

    @property
    def _edges(self) -> Any:
        return np.array([0, *self._ends], np.float64)

    def risk(self, outputs: Tensor) -> Tensor:
        """The mean, over time, of the chance of having had the event by the end of the interval."""
        widths = np.diff(self._edges) / self._ends[-1]
        return (1 - _surviving(outputs)) @ outputs.new_tensor(widths.tolist())

    def columns(self, outputs: Tensor) -> dict[str, Tensor]:
        chances = zip(self._ends, _surviving(outputs).unbind(1), strict=True)
        return super().columns(outputs) | {f"survival_{end:.12g}": column for end, column in chances}


def _surviving(outputs: Tensor) -> Tensor:
    return logsigmoid(-outputs).cumsum(dim=1).exp()


def survival(follow_up: FollowUp) -> Survival:
    return DiscreteTime(follow_up.intervals) if follow_up.intervals else Cox()
