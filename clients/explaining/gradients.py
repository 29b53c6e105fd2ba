"""Integrated gradients (Sundararajan et al. 2017), by Captum."""

import numpy as np
import torch
from torch import Tensor

from fedsim.clients.explaining.site import Site
from fedsim.clients.explaining.tables import Array

_STEPS = 10
_ROWS_PER_CLASS = 30
_POINTS_AT_ONCE = 320


def integrated_gradients(site: Site, x: Tensor, classes: Array) -> Array:
    """The signed attributions (rows, inputs) of one class's score for each row, from a baseline of zero."""
    from captum.attr import IntegratedGradients

    points = 1 if site.client.model.pretrained else _POINTS_AT_ONCE
    found, targets = torch.empty_like(x), torch.from_numpy(classes)
    for part in site.client.model.passes(x, site.client.train):
        rows = x[part]
        found[part] = IntegratedGradients(site.forward).attribute(
            rows, target=targets[part], n_steps=_STEPS, internal_batch_size=max(points, len(rows))
        )
    return found.detach().flatten(1).double().numpy()


def class_gradients(site: Site) -> tuple[Array, Array]:
    """Each class's mean |attribution| over some of its rows, and its direction. Zero for an absent or rare one."""
    train, layout = site.data.train, site.layout
    sizes, slopes = np.zeros((len(layout.classes), layout.count)), np.zeros((len(layout.classes), train.x[0].numel()))
    for label in np.flatnonzero(site.class_shares()):
        rows = train if layout.is_regression else train.take(np.flatnonzero(train.y == label))
        count = max(_ROWS_PER_CLASS, site.data.floor.min_count)
        x = site.disclosable(site.sample(rows, count, f"gradients of class {label}").x)
        found = integrated_gradients(site, x, np.full(len(x), label))
        sizes[label], slopes[label] = np.abs(layout.total(found)).mean(axis=0), (found * layout.inputs(x)).sum(axis=0)
    return sizes, layout.directions(slopes)
