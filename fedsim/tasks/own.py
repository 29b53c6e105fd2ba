"""The user's own `Task`, with its metrics as sums that clients can add."""

import math
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any, NoReturn

import torch
from torch import Tensor

from fedsim.common.floor import Floor
from fedsim.tasks import Statistics, SummedTask, Targets, Task
from fedsim.tasks.columns import as_lists

LOSS = "loss"


class OwnTask(SummedTask):
    """The statistics hold what `MetricSums.totals` gives for each metric. `names` begins with the main one."""

    def __init__(self, task: Task, names: list[str], outputs: int = 1) -> None:
        self.task, self.names, self.outputs = task, names, outputs

    @property
    def main_metric(self) -> str:  # type: ignore[override]
        return next(iter(self.names), LOSS)

    def loss(self, model: Any, batch: Any) -> Tensor:
        loss = self.task.loss(model, batch)
        if not isinstance(loss, Tensor):
            raise TypeError(f"`loss` returns a {type(loss).__name__}, and not a tensor")
        return loss.flatten(1).mean(dim=1) if loss.ndim > 1 else loss

    def predict(self, model: Any, batch: Any) -> Mapping[str, Any]:
        columns = self.task.predict(model, batch)
        if not isinstance(columns, Mapping):
            columns = {"prediction": columns}
        return {name: as_lists(cells) for name, cells in columns.items()}

    def metrics(self, model: Any, batch: Any) -> Mapping[str, Any]:
        """Compute the task's metrics. The loss is added if `names` has it and the task has no metric of that name."""
        found = self.task.metrics(model, batch)
        if not isinstance(found, Mapping):
            raise TypeError(f"`metrics` returns a {type(found).__name__}, and not a dict")
        # Calling a torchmetrics object updates it, and gives the value of that batch alone.
        called = {id(getattr(each, "_forward_cache", None)): each for each in self._metric_objects()}
        found = {str(name): called.get(id(value), value) for name, value in found.items()}
        return found if LOSS in found or LOSS not in self.names else found | {LOSS: self.loss(model, batch)}

    @contextmanager
    def summing(self) -> Iterator["MetricSums"]:
        """Sum the metrics of one set of rows. Every torchmetrics object is reset before and after."""
        sums = MetricSums()
        self._reset(self._metric_objects())
        try:
            yield sums
        finally:
            self._reset([*self._metric_objects(), *sums.objects.values()])

    def statistics_of(self, added: "MetricSums") -> Statistics:
        sums = added.totals()
        if unknown := sums.keys() - set(self.names):
            raise ValueError(f"`metrics` gives {min(unknown)!r} for only some batches. Give NaN for the others")
        listed = [sums.get(name, (0, 0, 0)) for name in self.names]
        return {"sums": torch.tensor(listed, dtype=torch.float64).view(-1, 3)}

    def no_statistics(self) -> Statistics:
        return self.statistics_of(MetricSums())

    def metrics_from(self, statistics: Statistics) -> dict[str, float]:
        sums = zip(self.names, statistics["sums"].tolist(), strict=True)
        return {name: total / values for name, (total, values, _) in sums if values}

    def disclosable(self, statistics: Statistics, floor: Floor) -> Statistics:
        sums = statistics["sums"]
        return {"sums": sums * torch.from_numpy(~floor.are_rare(sums[:, 2:].numpy()))}

    def metrics_to_withhold(self, labels: Tensor, statistics: Statistics, floor: Floor) -> tuple[str, ...]:
        are_rare = floor.are_rare(statistics["sums"][:, 2].numpy())
        return tuple(name for name, is_rare in zip(self.names, are_rare, strict=True) if is_rare)

    def misfit(self, outputs: Tensor, x: Tensor) -> str | None:
        return None

    def scores_in(self, outputs: Any) -> Any:
        return outputs

    def criterion(self, *_: Any, **__: Any) -> NoReturn:
        raise TypeError("the method compares outputs with targets, and your own Task does not expose those")

    count = predictions = criterion

    def _metric_objects(self) -> list[Any]:
        held = [
            item
            for value in vars(self.task).values()
            for item in (value.values() if hasattr(value, "keys") else [value])
        ]
        return list(filter(_is_metric_object, held))

    @staticmethod
    def _reset(objects: list[Any]) -> None:
        for each in objects:
            each.reset()


def unloaded(metrics: list[str], classes: list[Any], targets: Targets | None) -> OwnTask:
    """Without the user's code, for what needs only the names of the metrics or the number of outputs."""
    outputs = len(classes) or (len(targets.names) or math.prod(targets.shape) if targets else 1)
    return OwnTask(Task(), metrics, outputs)


class MetricSums:
    """The metrics of some rows, added up a batch at a time."""

    def __init__(self) -> None:
        self.objects: dict[str, Any] = {}
        self._sums: dict[str, tuple[float, float, float]] = {}
        self._rows = 0

    def add(self, found: Mapping[str, Any], rows: int) -> None:
        self._rows += rows
        for name, value in found.items():
            if _is_metric_object(value):
                self.objects[name], own = value, (0.0, 0.0, 0.0)
            else:
                own = _sums(name, value, rows)
            total, values, behind = self._sums.get(name, (0.0, 0.0, 0.0))
            self._sums[name] = total + own[0], values + own[1], behind + own[2]

    def totals(self) -> dict[str, tuple[float, float, float]]:
        """By name: the sum of the values, their number, and the most rows that they can be from."""
        computed = {name: torch.as_tensor(each.compute()).double().nanmean() for name, each in self.objects.items()}
        return self._sums | {name: _sums(name, value, self._rows) for name, value in computed.items()}


def _sums(name: str, value: Any, rows: int) -> tuple[float, float, float]:
    values = torch.as_tensor(value).detach().cpu().double()
    values = values.expand(rows) if values.ndim == 0 else values
    # A loss that is NaN shows divergence, so it is not left out.
    is_defined = ~values.isnan() | (name == LOSS)
    by_row = is_defined.reshape(rows, -1).any(dim=1) if len(values) == rows else is_defined
    return values[is_defined].sum().item(), int(is_defined.sum()), min(int(by_row.sum()), rows)


def _is_metric_object(value: Any) -> bool:
    return all(callable(getattr(value, name, None)) for name in ("update", "compute", "reset"))
