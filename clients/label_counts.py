"""A client's number of training rows in each class, for losses that correct for label skew."""

import torch
from torch import Tensor
from torch.nn.functional import pad

from fedsim import Client, ClientData, SettingError

COUNTS = "label-counts"
"""A part of a stage's instruction. It never leaves the client."""


def require_classes(client: Client) -> None:
    if client.model.preparation.task != "classification":
        raise SettingError(
            "strategy",
            "it corrects the cross-entropy by each class's number of rows, so it needs data.task: classification. "
            "Choose another strategy.",
        )
    if client.train.label_smoothing:
        raise ValueError(
            "it gives no probability to a class that a client lacks, so a smoothed label has an infinite loss. "
            "Remove train.label_smoothing"
        )


def count_labels(client: Client, data: ClientData) -> Tensor:
    labels = torch.cat([part.y for _, part in client.model.parts_of(data.train, client.train)])
    return labels.bincount(minlength=len(client.model.preparation.classes))


def for_logits(counts: Tensor, logits: Tensor) -> Tensor:
    """One count for each logit, since a network may have more outputs than there are classes."""
    return pad(counts.to(logits), (0, logits.shape[1] - len(counts)))
