"""Many clients' training on one frozen network, whose large products serve all their batches at once."""

import itertools
from collections.abc import Iterator, Sequence
from contextlib import ExitStack

import torch
from torch import Tensor

from fedsim.common.parts import map_tensors, own
from fedsim.core.client import Client, Trained, Trainer, TrainJob
from fedsim.data.federated import Rows
from fedsim.models.pretrained.base import PretrainedModel
from fedsim.training.minibatches import batches
from fedsim.training.optimizers import optimizing, trainable_names


class SharedBackboneTrainer(Trainer):
    """Trains several clients' adapters in the same passes through one frozen, pretrained backbone.

    Each job has its own optimiser, and the jobs' weights may differ in names and shapes. It uses the task's loss, and
    does not call a client's `loss` or `penalty`.
    """

    def unsupported(self, client: Client) -> str | None:
        return client.model.pretrained.fallback_reason if client.model.pretrained else "the model has no backbone"

    def train(self, client: Client, jobs: Sequence[TrainJob]) -> list[Trained]:
        if not jobs or (network := client.model.pretrained) is None:
            return []
        lr = client.train.lr_in(jobs[0].data.round)
        weights = [map_tensors(own, job.start) for job in jobs]
        steps, rows, totals = [0] * len(jobs), [0] * len(jobs), [0.0] * len(jobs)
        with client.model.training(), ExitStack() as stack, torch.enable_grad():
            optimizers = []
            for job, tensors in zip(jobs, weights, strict=True):
                groups = client.parameter_groups(trainable_names(tensors, client.model), lr, job.instruction)
                optimizers.append(stack.enter_context(optimizing(tensors, client.train, {}, lr, groups)))
            for step in itertools.zip_longest(*(batches(job.data, client.train.with_steps(job.steps)) for job in jobs)):
                for indices in _passes(network, {index: batch for index, batch in enumerate(step) if batch}):
                    given = [step[index] for index in indices]
                    with client.model.accelerator.computing():
                        outputs = network.run_each([weights[index] for index in indices], [batch.x for batch in given])
                    each = zip(outputs.split([len(batch) for batch in given]), given, strict=True)
                    means: Tensor = torch.stack([client.model.criterion(own, batch.y).mean() for own, batch in each])
                    means.sum().backward()
                    for index, batch, mean in zip(indices, given, means.tolist(), strict=True):
                        optimizers[index].step()
                        optimizers[index].zero_grad()
                        steps[index] += 1
                        rows[index] += len(batch)
                        totals[index] += mean * len(batch)
        return [
            Trained(map_tensors(Tensor.detach, weights[index]), steps[index], lr, totals[index] / rows[index], job.data)
            for index, job in enumerate(jobs)
        ]


def _passes(network: PretrainedModel, step: dict[int, Rows]) -> Iterator[list[int]]:
    """Group batches of similar length into passes, since a pass is padded to its longest row."""
    lengths = {index: int(network.lengths(batch.x).max()) for index, batch in step.items()}
    most = network.tokens_in_a_pass
    together: list[int] = []
    for index in sorted(step, key=lengths.__getitem__):
        if together and sum(len(step[one]) for one in [*together, index]) * lengths[index] > most:
            yield together
            together = []
        together.append(index)
    yield together
