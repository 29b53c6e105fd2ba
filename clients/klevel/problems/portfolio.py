"""A risk-averse portfolio as a composition: the mean return, then the variance about it, then their trade-off."""

import math
import statistics
from collections.abc import Sequence
from typing import Annotated, Any

import torch
from pydantic import Field
from torch import Tensor

from fedsim import Chart, ClientData, Exhibit, Table
from fedsim.clients.klevel.problem import Level, Problem


class Portfolio(Problem):
    """w = softmax(x),   h_1 = (w, E r'w),   h_2 = (mu, E (r'w - mu)^2),   f = -mu + aversion * sqrt(variance)

    A row is a period, and each column of numbers is an asset. Inside, returns are divided by the assets' mean standard
    deviation, so that percent and fractions take the same steps. The metrics are in the file's own unit.
    """

    def __init__(
        self,
        aversion: Annotated[
            float, Field(ge=0, description="The weight of the standard deviation of the return.")
        ] = 1.0,
    ) -> None:
        self._aversion = aversion

    def defaults(self) -> dict[str, Any]:
        periods = {"name": "iid", "clients": 8, "shuffle": False}
        return {"data.task": "none", "model": "none", "partition": periods, "train.lr": 0.5}

    def levels(self) -> Sequence[Level]:
        features = self.model.preparation.features
        if self.model.preparation.task != "none":
            raise ValueError("a table of returns has no label. Set data.task to none")
        for feature in features:
            # Prices, counters and dates written as numbers lie far from zero, and returns do not.
            if feature.kind == "categorical" or (feature.kind == "numeric" and feature.mean > feature.spread > 0):
                found = "words" if feature.kind == "categorical" else f"numbers around {feature.mean:.4g}"
                raise ValueError(
                    f"column {feature.name!r} holds {found}, not returns. Give each period's relative change, "
                    "or list the column under data.drop"
                )
        self._columns = [index for index, feature in enumerate(features) if feature.kind == "numeric"]
        self._assets = [features[index].name for index in self._columns]
        if len(self._assets) < 2:
            raise ValueError("a portfolio needs a table with a column of returns for each of two or more assets")
        self._unit = statistics.fmean(features[index].spread for index in self._columns) or 1.0
        count = len(self._assets)
        return [
            Level("logits", torch.zeros(count), self._trade_off, rows=None),
            Level("mean", torch.tensor([1 / count] * count + [0], dtype=self.dtype), value=self._mean),
            # A variance that started at zero would start where the root is steepest.
            Level("moments", torch.tensor([0.0, 1.0]), value=self._moments),
        ]

    def check(self, data: ClientData) -> None:
        gaps = torch.cat([data.train.x, data.test.x])[:, self._columns].isnan().sum(dim=0)
        if gaps.any():
            raise ValueError(
                f"column {self._assets[int(gaps.argmax())]!r} is empty in {int(gaps.max())} of its rows. "
                "Fill them in, remove those rows, or list the column under data.drop."
            )

    def measure(self, v: Any, data: ClientData) -> dict[str, float]:
        metrics: dict[str, float] = {}
        for prefix, rows in {"": data.train, "test_": data.test}.items():
            if rows:
                returns = (rows.x[:, self._columns] @ v.logits.softmax(dim=0)).double()
                metrics |= {f"{prefix}mean": float(returns.mean()), f"{prefix}square": float(returns.square().mean())}
        return metrics

    def figures(self, v: Any, measured: dict[str, float]) -> dict[str, float]:
        """Compute the metrics from the nodes' exact moments, because a tracked value lags and `plugin` has none."""
        metrics = {}
        for prefix in ("", "test_"):
            if (mean := measured.get(f"{prefix}mean")) is not None:
                risk = math.sqrt(max(measured[f"{prefix}square"] - mean**2, 0))
                metrics[f"{prefix}objective"] = self._aversion * risk - mean
                metrics |= {} if prefix else {"mean_return": mean, "risk": risk}
        return metrics

    def report(self, v: Any) -> Sequence[Exhibit]:
        shares, order = v.logits.softmax(dim=0).sort(descending=True, stable=True)
        columns = {"asset": [self._assets[index] for index in order.tolist()], "share": shares}
        return [Chart("The portfolio", columns, kind="bar"), Table("Shares", columns)]

    def _returns(self, batch: Any, shares: Tensor) -> Tensor:
        returns: Tensor = batch.x[:, self._columns] @ shares / self._unit
        return returns

    def _mean(self, v: Any, batch: Any) -> Tensor:
        shares = v.logits.softmax(dim=0)
        return torch.cat([shares, self._returns(batch, shares).mean()[None]])

    def _moments(self, v: Any, batch: Any) -> Tensor:
        shares, mean = v.mean[:-1], v.mean[-1]
        return torch.stack([mean, (self._returns(batch, shares) - mean).square().mean()])

    def _trade_off(self, v: Any, batch: Any) -> Tensor:
        loss: Tensor = self._aversion * (v.moments[1].clamp(min=0) + 1e-6).sqrt() - v.moments[0]
        return loss
