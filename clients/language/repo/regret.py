"""The scores of responses and the loss of pairs. Log-probabilities are (rows, tokens); `mask` marks the response."""

from typing import Literal

from torch import Tensor
from torch.nn.functional import logsigmoid

Variant = Literal["code", "paper"]


def negative_regret(
    policy: Tensor, reference: Tensor, behaviour: Tensor | None, mask: Tensor, variant: Variant = "code"
) -> Tensor:
    """RePO's score of each response, before scaling (Kim et al. 2026, arXiv:2606.09124).

    Each token contributes its log-ratio to the reference, plus the mean of (policy - behaviour) over the rest of the
    response.

    Args:
        policy: The tokens' log-probabilities under the trained model, with shape (responses, tokens).
        reference: Their log-probabilities under the reference model.
        behaviour: Their log-probabilities under the model that wrote them. None gives RePO_det.
        mask: True at the response's tokens.
        variant: In `paper`, the rest starts after the token, and contributions are summed. In the authors' `code`, the
            rest includes the token, and contributions are averaged.

    Returns:
        One score per response, for `preference_loss`.

    Examples:
        >>> import torch
        >>> from fedsim.clients.language.repo import negative_regret
        >>> policy, reference = torch.tensor([[-1.0, -2.0]]), torch.tensor([[-2.0, -2.0]])
        >>> negative_regret(policy, reference, None, torch.ones(1, 2), "paper").tolist()
        [-1.0]
    """
    if variant not in ("code", "paper"):
        raise ValueError(f"variant is {variant!r}; make it 'code' or 'paper'")
    mask = mask.bool()
    gaps = (policy if behaviour is None else policy - behaviour).where(mask, 0)
    sums, counts = _from_here_on(gaps), _from_here_on(mask.long())
    if variant == "paper":
        sums, counts = sums - gaps, counts - 1
    future = (sums / counts.clamp(min=1)).where(counts > 0, 0)
    return log_ratio(policy + future, reference, mask, normalised=variant == "code")


def log_ratio(policy: Tensor, reference: Tensor, mask: Tensor, normalised: bool = False) -> Tensor:
    """DPO's score of each response (Rafailov et al. 2023), before beta. `normalised` divides it by the length."""
    total = (policy - reference).where(mask.bool(), 0).sum(dim=-1)
    return total / mask.sum(dim=-1).clamp(min=1) if normalised else total


def preference_loss(chosen: Tensor, rejected: Tensor, scale: float = 1.0, rejected_weight: float = 1.0) -> Tensor:
    """The logistic loss of each pair: `-log sigmoid(scale * (chosen - rejected_weight * rejected))`.

    Args:
        chosen: The score of each chosen response.
        rejected: The score of each rejected response.
        scale: RePO's alpha, or DPO's beta.
        rejected_weight: RePO's lambda.

    Examples:
        >>> import torch
        >>> from fedsim.clients.language.repo import preference_loss
        >>> round(float(preference_loss(torch.tensor(1.0), torch.tensor(1.0))), 3)
        0.693
    """
    return -logsigmoid(scale * (chosen - rejected_weight * rejected))


def _from_here_on(values: Tensor) -> Tensor:
    return values.flip(-1).cumsum(dim=-1).flip(-1)
