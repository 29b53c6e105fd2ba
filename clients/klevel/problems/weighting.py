"""Data weighting: how much each site's rows help, as the top of a three-level pipeline."""

from collections.abc import Sequence
from typing import Annotated, Any, Literal

import torch
from pydantic import Field
from torch import Tensor, nn
from torch.nn.utils import parameters_to_vector

from fedsim import Cell, Chart, Exhibit, Note
from fedsim.clients.klevel.problem import Level, Problem
from fedsim.toolkit.options import Name, suggest

_PRETRAINING, _TUNING, _JUDGING = (0, 140 / 180), (140 / 180, 145 / 180), (145 / 180, 1)


class Weighting(Problem):
    """g_1 = sigmoid(x_n) l(y_1) + ridge ||y_1||^2,   g_2 = l(y_2) + ||y_2 - y_1||^2 / 2,   f = e(y_2) + 5e-5 ||x||^2

    Each is on its own share of the site's training rows. l is the model's loss, and e its chance of a wrong class or
    its absolute error. A bad site's judging rows are bad too, and l would reward the model for fitting their share;
    e sides with the majority. `corrupt` spoils some sites' pre-training labels, to show that they are found.
    """

    def __init__(
        self,
        corrupt: Annotated[tuple[Name, ...], Field(description="Sites whose labels are spoilt on purpose.")] = (),
        ridge: Annotated[float, Field(gt=0, description="The penalty on the pre-trained weights.")] = 0.005,
        loss: Annotated[Literal["task", "squared"], Field(description="`squared` fits one-hot labels.")] = "task",
        judge: Annotated[Literal["error", "loss"], Field(description="`loss` trusts every judging row.")] = "error",
    ) -> None:
        self._corrupt = corrupt
        self._judge_by = self._error if judge == "error" else self._fit
        self._ridge = ridge
        self._loss = loss

    def defaults(self) -> dict[str, Any]:
        return {"train.lr": 3.0}

    def levels(self) -> Sequence[Level]:
        if self.model.preparation.task not in ("classification", "regression"):
            raise ValueError("weighting needs rows with a class or a number to predict. Name it in data.label")
        for site in self._corrupt:
            if site not in self.nodes:
                raise ValueError(f"`corrupt` names {site!r}, which is no client. {suggest(site, self.nodes[:40])}")
        self._is_corrupt = torch.tensor([node in self._corrupt for node in self.nodes])
        return [
            Level("logits", torch.zeros(len(self.nodes)), self._judge, rows=_JUDGING),
            Level("pretrained", self.model.module, self._pretrain, rows=_PRETRAINING),
            Level("tuned", self.model.module, self._tune, rows=_TUNING),
        ]

    def figures(self, v: Any, measured: dict[str, float]) -> dict[str, float]:
        weights, is_corrupt = v.logits.sigmoid(), self._is_corrupt
        if is_corrupt.all() or not is_corrupt.any():
            return measured
        return measured | {
            "highest_corrupt_weight": weights[is_corrupt].max(),
            "lowest_clean_weight": weights[~is_corrupt].min(),
        }

    def describe(self, v: Any, node: str) -> dict[str, Cell]:
        own = v.logits[self.nodes.numbers[node]]
        return {"weight": float(own.sigmoid()), "rank": int((v.logits > own).sum()) + 1}

    def report(self, v: Any) -> Sequence[Exhibit]:
        weights, order = v.logits.sigmoid().sort(descending=True, stable=True)
        sites = [self.nodes[number] for number in order.tolist()]
        caption = "The weight of each site's rows in pre-training. All start at 0.5; clients.csv has the ranks."
        exhibits: list[Exhibit] = [Chart("Site weights", {"site": sites, "weight": weights}, caption, kind="bar")]
        if weights[0] > weights[-1]:
            summary = (
                f"The rows of site {sites[0]} help most, with weight {weights[0]:.2f}, and those of site {sites[-1]} "
                f"least, with {weights[-1]:.2f}. Sites below their starting weight of 0.5: "
                f"{int((weights < 0.5).sum())} of {len(sites)}."
            )
            exhibits.append(Note(summary, conclusion=True))
        return exhibits

    def _judge(self, v: Any, batch: Any) -> Tensor:
        loss: Tensor = self._judge_by(v.tuned, batch.x, batch.y) + 5e-5 * v.logits.square().sum()
        return loss

    def _pretrain(self, v: Any, batch: Any) -> Tensor:
        classes = len(self.model.preparation.classes)
        y = torch.where(self._is_corrupt[batch.node], (batch.y + 1) % classes if classes else -batch.y, batch.y)
        weighted: Tensor = v.logits[batch.node].sigmoid() * self._fit(v.pretrained, batch.x, y)
        return weighted + self._ridge * _flat(v.pretrained).square().sum()

    def _tune(self, v: Any, batch: Any) -> Tensor:
        return self._fit(v.tuned, batch.x, batch.y) + (_flat(v.tuned) - _flat(v.pretrained)).square().sum() / 2

    def _error(self, network: nn.Module, x: Tensor, y: Tensor) -> Tensor:
        outputs: Tensor = network(x)
        if self.model.preparation.classes:
            return 1 - outputs.softmax(dim=1).gather(1, y[:, None]).mean()
        return (outputs.reshape(y.shape) - y).abs().mean()

    def _fit(self, network: nn.Module, x: Tensor, y: Tensor) -> Tensor:
        outputs = network(x)
        if self._loss == "squared" and self.model.preparation.classes:
            is_right = y[:, None] == torch.arange(outputs.shape[1])
            errors: Tensor = outputs - is_right.to(outputs)
            return errors.square().sum(dim=1).mean() / 2
        return self.model.criterion(outputs, y).mean()


def _flat(network: nn.Module) -> Tensor:
    return parameters_to_vector(network.parameters())
