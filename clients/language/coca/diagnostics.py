"""Linear probing and erasure of a concept in hidden states."""

from collections.abc import Sequence

import torch
from torch import Tensor


def erase(hidden: Tensor, labels: Sequence[bool]) -> Tensor:
    """Remove the direction that separates two classes from hidden states.

    The result is `h - u u^T (h - mu)`, where u is the unit difference of the class means, and mu is the overall mean.

    Args:
        hidden: The states, with shape (rows, width).
        labels: Whether each row has the concept. Both classes must occur.

    Returns:
        States of the same shape, whose class means are equal.

    Examples:
        >>> import torch
        >>> from fedsim.clients.language.coca import erase
        >>> erase(torch.tensor([[0.0, 1.0], [2.0, 1.0]]), [False, True]).tolist()
        [[1.0, 1.0], [1.0, 1.0]]
    """
    marks = torch.tensor(labels, dtype=torch.bool)
    if marks.all() or not marks.any():
        raise ValueError("erasing a concept needs rows with it and rows without it")
    difference = hidden[marks].mean(dim=0) - hidden[~marks].mean(dim=0)
    # Means that differ only by rounding point in no direction.
    if difference.norm() <= 16 * torch.finfo(hidden.dtype).eps * hidden.norm(dim=1).mean():
        return hidden
    direction: Tensor = difference / difference.norm()
    return hidden - torch.outer((hidden - hidden.mean(dim=0)) @ direction, direction)


def probe_accuracy(fitted: Tensor, labels: Sequence[bool], tested: Tensor, truth: Sequence[bool]) -> float:
    """The accuracy on `tested` of a logistic regression that is fitted to `fitted`."""
    from sklearn.linear_model import LogisticRegression
    from sklearn.pipeline import make_pipeline
    from sklearn.preprocessing import StandardScaler

    probe = make_pipeline(StandardScaler(), LogisticRegression(max_iter=1000))
    return float(probe.fit(fitted.double().numpy(), labels).score(tested.double().numpy(), truth))
