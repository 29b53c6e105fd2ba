"""The scores of responses and the loss of pairs. Log-probabilities are (rows, tokens); `mask` marks the response."""

from typing import Literal

from torch import Tensor
from torch.nn.functional import logsigmoid

Variant = Literal["code", "paper"]


def negative_regret(
    policy: Tensor, reference: Tensor, behaviour: Tensor | None, mask: Tensor, variant: Variant = "code"
) -> Tensor:
    """RePO's score of each response, before the coefficient. With no `behaviour` it is RePO_det's.

    Each token adds its log-ratio to the reference, and the mean of (policy - behaviour) over the rest of the response.
    In the `paper` the rest starts after the token, and the terms are summed. In the authors' `code` it starts at the
    token, and the terms are averaged.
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
    """The loss of each pair of scores. `scale` is RePO's alpha or DPO's beta, and `rejected_weight` is lambda."""
    return -logsigmoid(scale * (chosen - rejected_weight * rejected))


def _from_here_on(values: Tensor) -> Tensor:
    return values.flip(-1).cumsum(dim=-1).flip(-1)
