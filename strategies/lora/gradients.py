"""Ours: comparing clients by the gradients of their rows at the common start.

Adapters that train alone drift apart even on the same task, so B cannot show whether two clients are alike. Gradients
at one point can: a client gives one for each of several folds of its rows, and the folds of alike clients are
exchangeable.
"""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from fedsim import Client, ClientData, Part, Parts, Round
from fedsim.clients.adapters import TASK
from fedsim.strategies.lora.tree import Matrix
from fedsim.toolkit.pretrained import B
from fedsim.toolkit.randomness import forward_pass, stream

GRADIENTS = "gradients"
FOLDS, FOLD_ROWS, WIDTH = 32, 8, 256
PERMUTATIONS = 999
_RIDGE = 10
"""The whitening's ridge, in median eigenvalues. Chosen on other seeds than the reported ones; 1 and 3 also work."""


def fold_gradients(client: Client, instruction: Parts, state: Parts, data: ClientData) -> Parts:
    """At a site: for each fold and block, a sketch of the gradient of B. Folds that it lacks the rows for are zero."""
    model, blocks = client.model, instruction[TASK]["blocks"]
    size = max(instruction[TASK]["rows"], data.floor.min_count)
    weights = {name: tensor.detach().clone() for name, tensor in model.visit(model.initial_weights()).items()}
    factors = [[weights[name + B].requires_grad_() for name in names] for names in blocks]
    order = torch.from_numpy(data.rng("gradient folds").permutation(len(data.train)))
    sketches = torch.zeros(FOLDS, len(blocks), WIDTH)
    for fold in range(min(FOLDS, len(order) // size)):
        for part in order[fold * size : (fold + 1) * size].split(
            client.train.micro_batch or client.train.batch_rows(size)
        ):
            with torch.enable_grad(), forward_pass(), model.in_mode_of_loss():
                loss = Client.loss(client, weights, model.visit(data.train.take(part)), {}, {})
                (loss.mean() * len(part) / size).backward()
        for block, own in enumerate(factors):
            gradient = torch.cat([(torch.zeros_like(b) if b.grad is None else b.grad).flatten() for b in own])
            sketches[fold, block] = sketch(gradient.cpu(), stream(data.seed, "gradient sketch", str(block), 0))
            for b in own:
                b.grad = None
    return {GRADIENTS: sketches}


def sketch(values: Tensor, rng: np.random.Generator) -> Tensor:
    """Sums of the values under random signs, which keep inner products on average."""
    signed = values * torch.from_numpy(rng.choice([-1, 1], len(values)))
    return pad(signed, (0, -len(signed) % WIDTH)).view(-1, WIDTH).sum(dim=0)


def ask_for_gradients(round: Round, clients: Sequence[str], blocks: list[list[str]]) -> dict[str, Tensor]:
    """`blocks` has the names of each block's matrices. A client that does not answer is left out."""
    task = {TASK: {"blocks": blocks, "rows": max(FOLD_ROWS, round.floor.min_count)}}
    expects = {GRADIENTS: Part(torch.zeros(FOLDS, len(blocks), WIDTH))}
    answers = round.ask(GRADIENTS, dict.fromkeys(clients, task), expects)
    sent = answers.part(GRADIENTS).each() if answers.clients else {}
    return {client: folds[folds.flatten(1).any(dim=1)] for client, folds in sent.items() if folds.any()}


def whitened(folds: Matrix) -> Matrix:
    """Whiten the sketches. Otherwise a few directions, such as that of the label proportions, would dominate.

    It does not know whose each fold is, so the permutation test stays exact.
    """
    centred = folds - folds.mean(axis=0) if len(folds) else folds
    if not centred.any():
        return centred
    directions, sizes, _ = np.linalg.svd(centred, full_matrices=False)
    variances = np.square(sizes[sizes > 1e-6 * sizes[0]])
    shrunk = directions[:, : len(variances)] * np.sqrt(variances / (variances + _RIDGE * np.median(variances)))
    lengths = np.linalg.norm(shrunk, axis=1, keepdims=True)
    return np.asarray(shrunk / np.where(lengths > 0, lengths, 1))


class Gradients:
    """The whitened folds of some clients, which are known by their indices."""

    def __init__(self, folds: Sequence[Tensor | None], blocks: int) -> None:
        """Each client's sketches have the shape (folds, blocks, width)."""
        given = [torch.zeros(0, blocks, WIDTH) if own is None else own for own in folds]
        self.counts = np.array([len(own) for own in given])
        self.owners = np.repeat(np.arange(len(given)), self.counts)
        self.blocks = [whitened(block.double().numpy()) for block in torch.cat(given).unbind(dim=1)]

    def means(self) -> list[Matrix]:
        """For each block, a row for each client. One without folds is at the centre."""
        ends, divisors = self.counts.cumsum()[:-1], np.maximum(self.counts, 1)[:, None]
        return [np.stack([own.sum(axis=0) for own in np.split(block, ends)]) / divisors for block in self.blocks]

    def p_value(self, clients: Sequence[int], rng: np.random.Generator) -> float:
        """Test whether these clients are alike, by permuting folds and comparing between-client sums of squares."""
        counts = self.counts[sorted(clients)]
        if len(counts := counts[counts > 0]) < 2:
            return 1.0
        folds, starts = np.hstack(self.blocks)[np.isin(self.owners, clients)], counts.cumsum() - counts

        def between(shuffled: Matrix) -> float:
            return float((np.square(np.add.reduceat(shuffled, starts)).sum(axis=1) / counts).sum())

        observed = between(folds) * (1 - 1e-9)  # the same assignment in another order must tie
        as_large = sum(between(folds[rng.permutation(len(folds))]) >= observed for _ in range(PERMUTATIONS))
        return (1 + as_large) / (1 + PERMUTATIONS)
