"""The clipped objective of one group of rollouts, reweighted so that cutting them adds no bias."""

import torch
from numpy.typing import ArrayLike
from torch import Tensor


def prefix_loss(new: Tensor, old: Tensor, kept: Tensor, rewards: Tensor, law: ArrayLike, clip: float = 0.1) -> Tensor:
    """`new`, `old` and `kept` are (rollouts, tokens): log-probabilities, and which tokens lie before each cutoff.

    `law` is each position's chance to be kept; all ones give the full-length loss. The sum is divided by the number
    of rollouts alone, since the number of tokens kept depends on the draw.
    """
    advantages = (rewards - rewards.mean()).to(new)[:, None]
    ratio = (new - old).where(kept, 0).exp()
    gains = torch.minimum(ratio * advantages, ratio.clamp(1 - clip, 1 + clip) * advantages)
    chances = torch.as_tensor(law).to(new).detach()[: new.shape[1]]
    return -(gains.where(kept, 0) / chances.where(kept, 1)).sum() / len(rewards)
