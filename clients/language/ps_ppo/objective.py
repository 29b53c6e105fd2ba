"""The clipped objective of one group of rollouts, reweighted so that cutting them adds no bias."""

import torch
from numpy.typing import ArrayLike
from torch import Tensor


def prefix_loss(new: Tensor, old: Tensor, kept: Tensor, rewards: Tensor, law: ArrayLike, clip: float = 0.1) -> Tensor:
    """PPO's clipped loss for one prompt's completions, reweighted so that truncating them adds no bias.

    The sum is divided only by the number of completions, since the number of tokens kept is random.

    Args:
        new: The tokens' log-probabilities under the trained policy, with shape (completions, tokens).
        old: Their log-probabilities under the policy that sampled them.
        kept: True for the tokens before each completion's cutoff.
        rewards: The reward of each completion. Advantages are these minus their mean.
        law: The probability of keeping each position. All ones give the full-length loss.
        clip: PPO's limit on the change in a token's probability ratio.

    Returns:
        A scalar to minimise.
    """
    advantages = (rewards - rewards.mean()).to(new)[:, None]
    ratio = (new - old).where(kept, 0).exp()
    gains = torch.minimum(ratio * advantages, ratio.clamp(1 - clip, 1 + clip) * advantages)
    chances = torch.as_tensor(law).to(new).detach()[: new.shape[1]]
    return -(gains.where(kept, 0) / chances.where(kept, 1)).sum() / len(rewards)
