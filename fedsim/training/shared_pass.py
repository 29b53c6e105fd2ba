"""Many clients' training on one frozen network, whose large products serve all their batches at once."""

import itertools
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from fedsim.data.rows import Rows
from fedsim.models.packaged import Packaged
from fedsim.parts import map_tensors, own
from fedsim.training.batched import Member
from fedsim.training.batches import steps_asked
from fedsim.training.optimizing import optimizing
from fedsim.training.plain import Trained, batches, trainable_names

if TYPE_CHECKING:
    from fedsim.base.client import Client


def train_sharing(client: "Client", members: Sequence[Member]) -> list[Trained]:
    """What the plain loop returns for each member. Their weights may differ in form, and each has its own optimiser."""
    network = client.model.packaged
    assert network is not None
    if not members:
        return []
    lr = client.train.lr_in(members[0].data.round)
    weights = [map_tensors(own, member.start) for member in members]
    steps, rows, totals = [0] * len(members), [0] * len(members), [0.0] * len(members)
    with client.model.training(), ExitStack() as stack, torch.enable_grad():
        optimizers = []
        for member, tensors in zip(members, weights, strict=True):
            groups = client.parameter_groups(trainable_names(tensors, client.model), lr, member.instruction)
            optimizers.append(stack.enter_context(optimizing(tensors, client.train, {}, lr, groups)))
        for step in itertools.zip_longest(*(_batches_of(client, member) for member in members)):
            for places in _passes(network, {place: batch for place, batch in enumerate(step) if batch}):
                given = [step[place] for place in places]
                with client.model.accelerator.computing():
                    outputs = network.run_each([weights[place] for place in places], [batch.x for batch in given])
                losses = client.model.criterion(outputs, torch.cat([batch.y for batch in given]))
                means: Tensor = torch.stack([own.mean() for own in losses.split([len(batch) for batch in given])])
                means.sum().backward()
                for place, batch, mean in zip(places, given, means.tolist(), strict=True):
                    optimizers[place].step()
                    optimizers[place].zero_grad()
                    steps[place] += 1
                    rows[place] += len(batch)
                    totals[place] += mean * len(batch)
    return [
        Trained(map_tensors(Tensor.detach, weights[place]), steps[place], lr, totals[place] / rows[place], member.data)
        for place, member in enumerate(members)
    ]


def _batches_of(client: "Client", member: Member) -> Iterator[Rows]:
    steps = steps_asked(member.instruction, member.data, client.train)
    return batches(member.data, client.train.with_steps(steps))


def _passes(network: Packaged, step: dict[int, Rows]) -> Iterator[list[int]]:
    """Batches of like length go together, since a pass is padded to its longest row."""
    lengths = {place: int(network.lengths(batch.x).max()) for place, batch in step.items()}
    most = network.tokens_in_a_pass
    together: list[int] = []
    for place in sorted(step, key=lengths.__getitem__):
        if together and sum(len(step[one]) for one in [*together, place]) * lengths[place] > most:
            yield together
            together = []
        together.append(place)
    yield together
