"""Data weighting: how much each site's rows help, as the top of a three-level pipeline."""

import math
from collections.abc import Mapping, Sequence
from typing import Annotated, Any, Literal

import numpy as np
import torch
from numpy.typing import NDArray
from pydantic import Field
from torch import Tensor, nn
from torch.nn.utils import parameters_to_vector

from fedsim import Cell, ClientData, Exhibit, SettingError, Weights
from fedsim.clients.klevel.problem import Level, Problem
from fedsim.clients.klevel.problems import chance
from fedsim.clients.klevel.problems.findings import HELD_OUT, NOISE, OWN, Findings
from fedsim.toolkit.options import Name, suggest

_PRETRAINING, _TUNING, _JUDGING = (0, 140 / 180), (140 / 180, 145 / 180), (145 / 180, 1)
_ROWS_AT_ONCE = 500


class Weighting(Problem):
    """g_1 = sigmoid(x_n) l(y_1) + ridge ||y_1||^2,   g_2 = l(y_2) + ||y_2 - y_1||^2 / 2,   f = e(y_2) + 5e-5 ||x||^2

    Each is on its own share of the site's training rows. l is the model's loss, and e its chance of a wrong class or
    its absolute error. A bad site's judging rows are bad too, and l would reward the model for fitting their share;
    e sides with the majority. `corrupt` spoils some sites' pre-training labels, to show that they are found.

    Among sound sites e is nearly flat in x, and the weights would follow the chance of which rows each site has. So f
    also has a tether, which holds a weight near the mean by the standard error of its site's help.
    """

    def __init__(
        self,
        corrupt: Annotated[tuple[Name, ...], Field(description="Sites whose labels are corrupted on purpose.")] = (),
        ridge: Annotated[float, Field(gt=0, description="The L2 penalty on the pre-trained weights.")] = 0.005,
        loss: Annotated[
            Literal["task", "squared"], Field(description="The task's loss, or the squared error on one-hot labels.")
        ] = "task",
        judge: Annotated[
            Literal["error", "loss"],
            Field(description="What the top level minimises. `loss` assumes that all labels are right."),
        ] = "error",
    ) -> None:
        self._corrupt = corrupt
        self._judge_by = self._errors if judge == "error" else self._losses
        self._ridge = ridge
        self._loss = loss

    def defaults(self) -> dict[str, Any]:
        return {"train.lr": 3.0}

    def levels(self) -> Sequence[Level]:
        if self.model.preparation.task not in ("classification", "regression"):
            raise SettingError("data.label", "weighting needs one class or number to predict for each row. Name it.")
        for site in self._corrupt:
            if site not in self.nodes:
                raise ValueError(f"`corrupt` names {site!r}, which is no client. {suggest(site, self.nodes[:40])}")
        self._is_corrupt = torch.tensor([node in self._corrupt for node in self.nodes])
        self._findings = Findings(self.nodes, {})
        self._top = Level("logits", torch.zeros(len(self.nodes)), self._judge, rows=_JUDGING)
        self._pretraining = Level("pretrained", self.model.module, self._pretrain, rows=_PRETRAINING)
        return [self._top, self._pretraining, Level("tuned", self.model.module, self._tune, rows=_TUNING)]

    def figures(self, v: Any, measured: dict[str, float]) -> dict[str, float]:
        weights, is_corrupt = v.logits.sigmoid(), self._is_corrupt
        if is_corrupt.all() or not is_corrupt.any():
            return measured
        return measured | {
            "highest_corrupt_weight": weights[is_corrupt].max(),
            "lowest_clean_weight": weights[~is_corrupt].min(),
        }

    def survey(self, v: Any, z: Mapping[str, Weights], data: ClientData) -> dict[str, float]:
        return {"noise": chance.standard_error(*self._helps(v, z, data))}

    def summarize(self, v: Any, z: Mapping[str, Weights], data: ClientData) -> dict[str, Any]:
        floor, summary = data.floor, dict[str, Any]()
        helps, rows = self._helps(v, z, data)
        if floor.admits(len(helps), "the noise in its weight") and not floor.standing_out(helps).size:
            summary[NOISE] = chance.standard_error(helps, rows)
        for name, (x, y) in {OWN: self._own_rows(data), HELD_OUT: self._rows(self._top, data)}.items():
            with torch.no_grad():
                parts = zip(x.split(_ROWS_AT_ONCE), y.split(_ROWS_AT_ONCE), strict=True)
                misfits = torch.cat([self._misfits(v.tuned, *part) for part in parts]).double().numpy()
            misfits = np.delete(misfits, floor.standing_out(misfits))
            if floor.admits(len(misfits), f"the model's misfit on its {name} rows"):
                summary[name] = list(chance.Sums.of(misfits))
        return summary

    def conclude(self, summaries: Mapping[str, dict[str, Any]]) -> None:
        self._findings = Findings(self.nodes, summaries)

    def describe(self, v: Any, node: str) -> dict[str, Cell]:
        return self._findings.describe(v.logits, node)

    def report(self, v: Any) -> Sequence[Exhibit]:
        return self._findings.report(v.logits)

    def _helps(self, v: Any, z: Mapping[str, Weights], data: ClientData) -> tuple[NDArray[np.float64], int]:
        """How much some pre-training rows would each lower the judged error, and how many rows the site has.

        A row's help is <z_1, grad l> times the mean weight, and the site's mean help is what moves its weight.
        """
        x, y = self._own_rows(data)
        some = slice(None, None, math.ceil(len(y) / _ROWS_AT_ONCE))
        losses, adjoint = self._losses(v.pretrained, x[some], y[some]), z["pretrained"]
        parameters, shares = dict(v.pretrained.named_parameters()), torch.zeros_like(losses, requires_grad=True)
        trained = [parameters[name] for name in adjoint]
        slopes = torch.autograd.grad(losses, trained, shares, create_graph=True, materialize_grads=True)
        along = torch.stack([(slope * own).sum() for slope, own in zip(slopes, adjoint.values(), strict=True)]).sum()
        helps = torch.autograd.grad(along, shares)[0] * v.logits.detach().sigmoid().mean()
        return helps.double().numpy(), len(y)

    def _misfits(self, network: nn.Module, x: Tensor, y: Tensor) -> Tensor:
        """Each row's error. For classes, the error that the model expects is subtracted, so hard rows do not count."""
        if not self.model.preparation.classes:
            return self._errors(network, x, y)
        chances: Tensor = network(x).softmax(dim=1)
        return chances.square().sum(dim=1) - chances.gather(1, y[:, None])[:, 0]

    def _rows(self, level: Level, data: ClientData) -> tuple[Tensor, Tensor]:
        rows = self.sample(level, data, None, data.rng("all rows"))
        x, y = (part.to(self.dtype) if part.is_floating_point() else part for part in (rows["x"], rows["y"]))
        return x, y

    def _own_rows(self, data: ClientData) -> tuple[Tensor, Tensor]:
        x, y = self._rows(self._pretraining, data)
        return x, self._labels(y, self.nodes.numbers[data.client])

    def _labels(self, y: Tensor, node: Tensor | int) -> Tensor:
        classes = len(self.model.preparation.classes)
        return torch.where(self._is_corrupt[node], (y + 1) % classes if classes else -y, y)

    def _judge(self, v: Any, batch: Any) -> Tensor:
        loss: Tensor = self._judge_by(v.tuned, batch.x, batch.y).mean() + 5e-5 * v.logits.square().sum()
        return loss + chance.tether(v.logits.sigmoid(), batch.node, batch.noise)

    def _pretrain(self, v: Any, batch: Any) -> Tensor:
        loss = self._losses(v.pretrained, batch.x, self._labels(batch.y, batch.node)).mean()
        weighted: Tensor = v.logits[batch.node].sigmoid() * loss
        return weighted + self._ridge * _flat(v.pretrained).square().sum()

    def _tune(self, v: Any, batch: Any) -> Tensor:
        distance = (_flat(v.tuned) - _flat(v.pretrained)).square().sum()
        return self._losses(v.tuned, batch.x, batch.y).mean() + distance / 2

    def _errors(self, network: nn.Module, x: Tensor, y: Tensor) -> Tensor:
        outputs: Tensor = network(x)
        if self.model.preparation.classes:
            return 1 - outputs.softmax(dim=1).gather(1, y[:, None])[:, 0]
        return (outputs.reshape(y.shape) - y).abs().reshape(len(y), -1).mean(dim=1)

    def _losses(self, network: nn.Module, x: Tensor, y: Tensor) -> Tensor:
        outputs = network(x)
        if self._loss == "squared" and self.model.preparation.classes:
            is_right = y[:, None] == torch.arange(outputs.shape[1])
            errors: Tensor = outputs - is_right.to(outputs)
            return errors.square().sum(dim=1) / 2
        return self.model.criterion(outputs, y)


def _flat(network: nn.Module) -> Tensor:
    return parameters_to_vector(network.parameters())
