"""DP-SGD for many clients at once. Each has the batches and the noise that it would have alone."""

import math
from collections.abc import Sequence
from typing import cast

import numpy as np
import torch
from torch import Tensor

from fedsim.common.parts import Weights
from fedsim.core.client import CannotBatch, Client, TrainJob
from fedsim.core.low_rank import CohortWeights, Stack, first_clients
from fedsim.data.federated import ClientData, Rows
from fedsim.data.indices import Indices
from fedsim.models.model import Model
from fedsim.scenario.train import TrainSettings
from fedsim.training.batched import BatchedTrainer, Cohort, Gradients
from fedsim.training.dp_sgd import SealedData, plan_poisson_batches, private_dropout, sealed, step_noise
from fedsim.training.dropout import Dropout
from fedsim.training.minibatches import NO_ROW, CohortBatches, count_steps
from fedsim.training.row_gradients import RowReplay, add_clipped


def bytes_of_each_row(model: Model) -> int:
    """Count the bytes of the gradients that DP-SGD must form separately for each row."""
    matrices = model.operations.matrices
    return sum(model.module.get_parameter(name).nbytes for name in model.parameters if name not in matrices)


class PrivateTrainer(BatchedTrainer):
    def unsupported(self, client: Client) -> str | None:
        if not client.model.operations or client.model.keeps_statistics:
            return "DP-SGD clips each row's own gradient, and the network's `forward` cannot be recorded"
        if client.model.accelerator.device == "mps":
            return "DP-SGD takes its norms in float64, which MPS lacks"
        if reason := self._spec.own_hook("loss", "predict", "work"):
            return f"DP-SGD clips each row's own gradient, and {reason}"
        return super().unsupported(client)

    def train(self, client: Client, jobs: Sequence[TrainJob]) -> Cohort:
        return _PrivateCohort(client, self._spec, jobs)


class _PoissonBatches(CohortBatches):
    def _pool_of(self, data: ClientData) -> Rows:
        return sealed(data)._data._located()[0]

    def _plan(self, job: TrainJob, settings: TrainSettings) -> tuple[Indices, Indices]:
        data = sealed(job.data)
        plan, variations = plan_poisson_batches(data, settings, job.steps or count_steps(data.train_rows, settings))
        return np.where(plan == NO_ROW, NO_ROW, data._data._located()[1][plan]), variations

    def _padded_width(self, rows: int) -> int:
        """Round up by at most an eighth. The sizes are random, and oneDNN compiles its kernels for each size."""
        return rows + -rows % (1 << max(rows.bit_length() - 4, 0))

    def _divisors(self, settings: TrainSettings) -> Indices:
        """Use the expected batch sizes, because the actual sizes would reveal which rows were drawn."""
        return np.repeat(list(map(settings.batch_rows, self.examples)), self.steps)

    def mean_losses(self, losses: Sequence[Tensor]) -> list[float]:
        return [math.nan] * len(self.jobs)


class _PrivateCohort(Cohort):
    _kind_of_batches = _PoissonBatches

    def _dropout(self) -> Dropout:
        return private_dropout(sealed(self.jobs[0].data))

    def _low_rank(self, name: str, inputs: int | None) -> None:
        """No layer is kept in low-rank form, because the noise has full rank."""

    def _replay(self) -> Gradients:
        if (replay := super()._replay()) is None:
            raise CannotBatch("DP-SGD clips each row's own gradient, and the client trains tensors of its own")
        shapes = {name: self._starts[name].shape[1:] for name in self._trainable}
        return _NoisedMeans(self._client, replay, [sealed(job.data) for job in self.jobs], shapes)


class _NoisedMeans:
    def __init__(
        self, client: Client, replay: Gradients, data: list[SealedData], shapes: dict[str, torch.Size]
    ) -> None:
        self._client, self._rows, self._data, self._shapes = client, RowReplay(client.model, replay), data, shapes

    def gradients(self, weights: CohortWeights, batch: Rows, scale: Tensor) -> tuple[Tensor, dict[str, Stack]]:
        model, (clients, rows) = self._client.model, scale.shape
        active = {name: first_clients(stack, clients) for name, stack in cast(Weights, weights).items()}
        means = model.visit(step_noise(self._data[:clients], self._client.train, self._shapes, model.dtype))
        add_clipped(self._rows.gradients(active, batch, clients, rows), self._data[0]._clip, scale, means)
        return scale, {**means}
