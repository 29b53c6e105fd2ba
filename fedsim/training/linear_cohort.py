"""Batched SGD whose penalty has a constant gradient for each client, made of tensors that are not copied."""

from collections.abc import Callable, Iterable, Mapping, Sequence

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from fedsim.core.client import Client, TrainJob
from fedsim.core.combinations import Combination
from fedsim.core.low_rank import Factored, LowRank, product
from fedsim.core.spec import MethodSpec
from fedsim.training.batched import Cohort, Gradients
from fedsim.training.quadratic import Quadratic

Slopes = Callable[[str, Sequence[TrainJob]], Combination]
"""Gives the constant gradient of one of the weights, for the jobs in this order."""


class LinearCohort(Cohort):
    """The penalty's gradient at a tensor w is `pull * w + slope`. A low-rank matrix stays so, beside its slope."""

    def __init__(
        self, client: Client, spec: MethodSpec, jobs: Sequence[TrainJob], pulls: Mapping[str, float], slopes: Slopes
    ) -> None:
        self._pulls, self._slopes = pulls, slopes
        super().__init__(client, spec, jobs)

    def slope_factors(self, name: str) -> list[float]:
        """For each job, the multiple of its slope that `updates` leaves out of this tensor."""
        stack = self._weights[name]
        on_slope = stack.on_slope[self._batches.steps] if isinstance(stack, _Sloped) else np.zeros(len(self.jobs))
        return list(on_slope.tolist())

    def _quadratic_penalty(self) -> dict[str, Quadratic]:
        return {name: Quadratic(pull) for name, pull in self._pulls.items() if name in self._trainable}

    def _factored(self, name: str, rows: int, factors: NDArray[np.float64] | None) -> LowRank:
        if name not in self._pulls:
            return super()._factored(name, rows, factors)
        # The slope is part of every step's gradient.
        counted = np.arange(self._batches.steps[0] + 1) if factors is None else factors[:, 1:].sum(axis=1)
        inputs = self._batches.inputs_of_each() if name in self._client.model.operations.first_matrices else None
        slope = self._slopes(name, self.jobs)
        return _Sloped(self._starts[name][0], rows, factors, slope, -self._lr * counted, inputs)

    def _train(self, source: Gradients) -> list[float]:
        self._penalty = {
            name: Quadratic(part.pull, slope=self._slopes(name, self.jobs).dense())
            for name, part in (self._penalty or {}).items()
            if isinstance(self._weights[name], Tensor)
        }
        return super()._train(source)


def _products_ahead(matrices: Combination, inputs: Iterable[Tensor], rows: int) -> Tensor:
    """Each client's matrix times all its inputs, as (clients, rows, outputs)."""
    outputs, width = matrices.like.shape
    found = matrices.like.new_zeros(len(matrices), rows, outputs)
    for client, (values, own) in enumerate(zip(inputs, found, strict=True)):
        vectors = values.view(-1, width)
        for factor, matrix in matrices.tensors_of(client):
            own[: len(vectors)].add_(product(vectors, matrix.T), alpha=factor)
    return found


class _Sloped(LowRank):
    """After t steps a client's matrix has one more term, which is `on_slope[t]` times its slope."""

    def __init__(
        self,
        start: Tensor,
        rows: int,
        factors: NDArray[np.float64] | None,
        slope: Combination,
        on_slope: NDArray[np.float64],
        inputs: Iterable[Tensor] | None,
    ) -> None:
        """With each client's `inputs` for all its steps, a slope is read once, and not at every step."""
        super().__init__(start, len(slope), rows, factors)
        self.on_slope = on_slope
        self._common, own = slope.split()
        self._own = own.dense() if own.terms and inputs is None else None
        self._ahead = _products_ahead(own, inputs, rows) if own.terms and inputs is not None else None

    def linear(self, inputs: Tensor) -> Tensor:
        outputs, (clients, rows, _) = super().linear(inputs), inputs.shape
        if self._ahead is not None:
            return outputs.add_(self._ahead[:clients, self._rows : self._rows + rows], alpha=self._on_slope)
        return outputs if self._own is None else self._with_own(outputs, inputs, self._own.mT)

    def backward(self, gradient: Tensor) -> Tensor:
        found = super().backward(gradient)
        return found if self._own is None else self._with_own(found, gradient, self._own)

    def descend(self, gradient: Factored, lr: float) -> None:
        """What the clients' slopes have in common joins the matrix that they share a product with."""
        super().descend(gradient, lr)
        self._shared = (self.start * self._on_start).add_(self._common, alpha=self._on_slope)
        self._on_start = 1.0

    @property
    def _on_slope(self) -> float:
        return float(self.on_slope[len(self._widths)])

    def _with_own(self, result: Tensor, values: Tensor, matrices: Tensor) -> Tensor:
        return result.baddbmm_(values, matrices[: len(values)], alpha=self._on_slope) if self._rows else result
