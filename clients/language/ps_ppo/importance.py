"""How much each position matters to the gradient, from what generation computes anyway."""

import torch
from torch import Tensor


def gradient_size(hidden: Tensor, probabilities: Tensor, tokens: Tensor) -> Tensor:
    """For each row, the squared norm of the gradient of log p[token] with respect to the output matrix."""
    own = probabilities.gather(-1, tokens[..., None])[..., 0]
    spread = 1 - 2 * own + torch.linalg.vecdot(probabilities, probabilities)
    size: Tensor = torch.linalg.vecdot(hidden, hidden) * spread.clamp(min=0)
    return size


def reward_uncertainty(tokens: Tensor, probabilities: Tensor, is_running: Tensor, is_success: Tensor) -> Tensor:
    """At each position, the error of the best guess of success from the next token alone.

    `tokens` and `probabilities` are (rollouts, positions, k): the likeliest next tokens, which are renormalised.
    Only the rollouts that are still running count, also towards the success rate.
    """
    shares = (probabilities / probabilities.sum(dim=-1, keepdim=True)).where(is_running[..., None], 0)
    signed = shares.where(is_success[:, None, None], -shares) / is_running.sum(dim=0)[:, None]
    length = tokens.shape[1]
    keys, slots = (tokens * length + torch.arange(length)[:, None]).unique(return_inverse=True)
    differences = signed.new_zeros(len(keys)).index_add_(0, slots.flatten(), signed.flatten())
    distance = signed.new_zeros(length).index_add_(0, keys % length, differences.abs())
    return ((1 - distance) / 2).clamp(min=0)
