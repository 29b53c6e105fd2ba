"""Whether a site's own labels would teach the model something else. This is a fedsim extension.

A table of the global model never sees a label. So the site trains a copy on its own labels, makes a second table, and
measures how far that is from the first. A small site's copy moves far whatever its labels, so it does the same with
labels drawn from the global model.
"""

import copy
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch
from torch import Tensor

from fedsim import WEIGHTS, Client, Rows, Weights
from fedsim.clients.explaining.shuffling import shuffles
from fedsim.clients.explaining.site import Site
from fedsim.clients.explaining.surrogate import softmax
from fedsim.clients.explaining.tables import Array, jsd, normalise
from fedsim.toolkit.options import Schedule
from fedsim.toolkit.training import Estimator, bind_client

_ESTIMATOR_PASSES = 5


@dataclass(frozen=True)
class Shift:
    distance: float
    by_chance: float
    gains: Array
    """For each feature, the share of importance that the site's labels add to it."""
    reversals: Array
    """For each feature, the share that they turn to the opposite direction."""


def label_shift(site: Site, rows: Rows, steps: int) -> Shift:
    x, y = site.disclosable(rows.x), rows.y.numpy()
    layout, shares = site.layout, site.class_shares()
    copies = [_trained(site, x, labels, steps) for labels in (y, _drawn_labels(site, site.scores(x), y))]
    signed_tables = _shuffled_tables if layout.is_all_shuffled else _linear_tables
    first, own, chance = signed_tables(site, x, [site.weights, *copies])
    (first_for, first_against), (own_for, own_against) = np.split(first, 2, axis=1), np.split(own, 2, axis=1)
    gains = layout.total(own_for + own_against - first_for - first_against)
    reversals = layout.total(np.minimum(first_for, own_against) + np.minimum(first_against, own_for))
    return Shift(
        float(shares @ jsd(own, first)), float(shares @ jsd(chance, first)), shares @ gains, shares @ reversals
    )


def _linear_tables(site: Site, x: Tensor, models: list[Weights]) -> Array:
    """Evidence for and against as separate entries, because |W| would not notice swapped labels.

    The entries are squared, so that many small weights that are only noise do not outweigh a few large ones.
    """
    inputs = site.layout.inputs(x)
    spreads = np.sqrt(((inputs**2).mean(axis=0) - inputs.mean(axis=0) ** 2).clip(min=0))  # sparse rows have no std
    weights = np.stack([site.surrogate(x, site.scores(x, model)).weights for model in models]) * spreads
    return normalise(np.concatenate([weights.clip(min=0), weights.clip(max=0)], axis=2) ** 2)


def _shuffled_tables(site: Site, x: Tensor, models: list[Weights]) -> Array:
    """Signed tables from shuffling: each column's squared effects, with and against those in the first model.

    A linear surrogate of a model that is far from linear is mostly noise, and would set ordinary sites apart.
    """
    layout, x = site.layout, site.disclosable(x[: site.pairs])
    tables = np.zeros((len(models), len(layout.classes), 2, layout.count))
    each = (shuffles(partial(site.scores, weights=model), x, layout, layout.shuffled, site.pairs) for model in models)
    for same in zip(*each, strict=True):
        moves = np.stack([shuffle.moves for shuffle in same]) * np.where(same[0].moves < 0, -1, 1)
        sides = np.stack([moves.clip(min=0), moves.clip(max=0)], axis=-1)
        tables[..., same[0].feature] = np.square(sides).mean(axis=(1, 2))
    return normalise(tables.reshape(*tables.shape[:2], -1))


def _drawn_labels(site: Site, teacher: Array, y: Array) -> Array:
    rng = site.data.rng("labels by chance")
    if site.layout.is_regression:
        return np.asarray(teacher[:, 0] + rng.permutation(y - teacher[:, 0]), y.dtype)
    return np.asarray(rng.multinomial(1, softmax(teacher)).argmax(axis=1))


class _Plain(Client):
    """The site's client without the terms that its method adds to keep it near the other clients."""

    def __init__(self, client: Client, steps: int) -> None:
        self._client = client
        steps = min(steps, _ESTIMATOR_PASSES) if isinstance(client.model.module, Estimator) else steps
        bind_client(self, client.model, client.train.model_copy(update={"steps": steps, "schedule": Schedule()}))

    def predict(self, weights: Weights, x: Tensor) -> Tensor:
        return self._client.predict(weights, x)


def _trained(site: Site, x: Tensor, y: Array, steps: int) -> Weights:
    data = copy.copy(site.data)
    data.train = Rows(x, torch.from_numpy(y))
    return _Plain(site.client, steps).train_locally({WEIGHTS: site.weights}, {}, data).weights
