"""How much each position matters to the gradient, from what generation computes anyway."""

import torch
from torch import Tensor


def gradient_size(hidden: Tensor, probabilities: Tensor, tokens: Tensor) -> Tensor:
    """The squared norm of the gradient of a sampled token's log-probability with respect to the output matrix.

    Args:
        hidden: The input of the output layer, with shape (rows, width).
        probabilities: The next-token distribution, with shape (rows, vocabulary).
        tokens: The sampled token of each row.

    Returns:
        One value per row.

    Examples:
        >>> import torch
        >>> from fedsim.clients.language.ps_ppo import gradient_size
        >>> gradient_size(torch.tensor([[3.0, 4.0]]), torch.tensor([[0.5, 0.5]]), torch.tensor([0])).tolist()
        [12.5]
    """
    own = probabilities.gather(-1, tokens[..., None])[..., 0]
    spread = 1 - 2 * own + torch.linalg.vecdot(probabilities, probabilities)
    size: Tensor = torch.linalg.vecdot(hidden, hidden) * spread.clamp(min=0)
    return size


def reward_uncertainty(tokens: Tensor, probabilities: Tensor, is_running: Tensor, is_success: Tensor) -> Tensor:
    """At each position, the error rate of the best prediction of success from the next token alone.

    Only unfinished completions count at a position, including for the success rate.

    Args:
        tokens: The k likeliest next tokens, with shape (completions, positions, k).
        probabilities: Their probabilities, which are renormalised.
        is_running: Whether each completion is unfinished at each position.
        is_success: Whether each completion succeeded.

    Returns:
        One value per position, from 0 to 0.5.
    """
    shares = (probabilities / probabilities.sum(dim=-1, keepdim=True)).where(is_running[..., None], 0)
    signed = shares.where(is_success[:, None, None], -shares) / is_running.sum(dim=0)[:, None]
    length = tokens.shape[1]
    keys, slots = (tokens * length + torch.arange(length)[:, None]).unique(return_inverse=True)
    differences = signed.new_zeros(len(keys)).index_add_(0, slots.flatten(), signed.flatten())
    distance = signed.new_zeros(length).index_add_(0, keys % length, differences.abs())
    return ((1 - distance) / 2).clamp(min=0)
