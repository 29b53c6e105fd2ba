"""Integrated gradients (Sundararajan et al. 2017), by Captum."""

import numpy as np
import torch

from fedsim.clients.explaining.site import Site
from fedsim.clients.explaining.tables import Array

_STEPS = 10
_ROWS_PER_CLASS = 30
_POINTS_AT_ONCE = 320


def integrated_gradients(site: Site, x: Array, classes: Array) -> Array:
    """The signed attributions (rows, features) of one class's score for each row, from a baseline of zero."""
    from captum.attr import IntegratedGradients

    found = IntegratedGradients(site.forward).attribute(
        torch.from_numpy(x),
        target=torch.from_numpy(classes),
        n_steps=_STEPS,
        internal_batch_size=max(_POINTS_AT_ONCE, len(x)),
    )
    return site.layout.total(found.detach().double().numpy())


def class_gradients(site: Site) -> tuple[Array, Array]:
    """Each class's mean |attribution| over some of its rows, and the direction of each. Zero for an absent class."""
    train, layout = site.data.train, site.layout
    sizes, slopes = np.zeros((len(layout.classes), layout.count)), np.zeros((len(layout.classes), train.x[0].numel()))
    for label in np.flatnonzero(site.class_shares()):
        rows = train if layout.is_regression else train.take(np.flatnonzero(train.y == label))
        x, _ = site.sample(rows, _ROWS_PER_CLASS, f"gradients of class {label}")
        found = integrated_gradients(site, x, np.full(len(x), label))
        sizes[label], slopes[label] = np.abs(found).mean(axis=0), (found[:, layout.feature_of] * x).sum(axis=0)
    return sizes, layout.directions(slopes)
