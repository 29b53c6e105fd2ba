"""A client's features added up by class, for methods that share prototypes."""

import torch

from fedsim.common.parts import Weights
from fedsim.core.client import Client
from fedsim.data.federated import ClientData
from fedsim.models.model import Model


@torch.no_grad()
def no_class_sums(model: Model) -> Weights:
    """Return zeros in the form that `class_sums` gives.

    Use it to declare the part in a strategy's `expects`, and as the totals before round 1.

    Args:
        model: The run's model, such as `round.model`.

    Returns:
        A dict with `sums` of shape (classes, features) and `counts` of shape (classes,).

    Raises:
        ValueError: If the task has no classes.
    """
    if not (classes := len(model.preparation.classes)):
        raise ValueError("it adds up features by class, and the task has no classes. Use it for a classification")
    with model.evaluating():
        _, features = model.features(model.initial_weights(), model.blank_rows())
    return {"sums": features.new_zeros(classes, features.shape[1]), "counts": features.new_zeros(classes)}


@torch.no_grad()
def class_sums(client: Client, weights: Weights, data: ClientData) -> Weights:
    """Add up the features of a client's training rows by class.

    The features are the inputs of the model's last layer. At a real site, a class with fewer rows than the disclosure
    floor is sent as zeros. So is the next smallest class, because subtraction would otherwise reveal the first.

    Args:
        client: The client, for its model and its batch size.
        weights: The weights at which to compute the features.
        data: The client's data.

    Returns:
        A dict with `sums` of shape (classes, features), and the `counts` of rows, of shape (classes,).

    Examples:
        >>> import fedsim
        >>> class WithPrototypes(fedsim.Client):
        ...     def reply(self, trained, instruction, state):
        ...         return {"classes": fedsim.class_sums(self, trained.weights, trained.data)}
    """
    model, totals = client.model, no_class_sums(client.model)
    sums, counts = totals["sums"], totals["counts"]
    with model.evaluating():
        for _, part in model.parts_of(data.train, client.train):
            sums.index_add_(0, part.y, model.features(weights, part.x)[1].to(sums))
            counts += part.y.bincount(minlength=len(counts))
    is_withheld = torch.tensor([not data.floor.admits(int(count), "a rare class's features") for count in counts])
    if is_withheld.any():
        is_withheld[counts.masked_fill(is_withheld | (counts == 0), torch.inf).argmin()] = True
    sums[is_withheld], counts[is_withheld] = 0, 0
    return totals
