"""Retrieval and stitching between every ordered pair of encoders."""

import warnings
from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from fedsim.clients.multimodal.gcpa.universe import similarities

_CLASSES_AT_MOST = 200


def ranks(queries: Tensor, gallery: Tensor) -> Tensor:
    """The rank of each query's own item among its results, from 1. A tie goes to the earlier row."""
    found: list[Tensor] = []
    done, indices = 0, torch.arange(len(gallery))
    for block in similarities(queries, gallery):
        rows = torch.arange(done, done := done + len(block))[:, None]
        own = block.gather(1, rows)
        found.append(1 + ((block > own) | ((block == own) & (indices < rows))).sum(dim=1))
    return torch.cat(found)


def retrieval(queries: Tensor, gallery: Tensor) -> dict[str, float]:
    found = ranks(queries, gallery)
    return {"rank1": float((found == 1).double().mean()), "rank10": float((found <= 10).double().mean())}


def has_classes(labels: Sequence[str]) -> bool:
    return 2 <= len(set(labels) - {""}) <= min(_CLASSES_AT_MOST, len(labels) // 2)


def stitching(
    train: Tensor, labels: Sequence[str], tests: Mapping[str, Tensor], answers: Sequence[str]
) -> dict[str, float]:
    """Fit a linear classifier on one encoder, and return its accuracy on each other. Unlabelled rows are skipped."""
    from sklearn.exceptions import ConvergenceWarning
    from sklearn.linear_model import LogisticRegression

    known, asked = ([row for row, label in enumerate(split) if label] for split in (labels, answers))
    with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
        probe = LogisticRegression(max_iter=300).fit(train[known].numpy(), [labels[row] for row in known])
    return {name: probe.score(test[asked].numpy(), [answers[row] for row in asked]) for name, test in tests.items()}
