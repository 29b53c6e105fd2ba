"""PS-PPO: policy updates on sampled prefixes (Hwang and Kim 2026, arXiv:2606.29758)."""

from fedsim.clients.language.ps_ppo.cutoffs import draw_cutoffs, keep_probabilities
from fedsim.clients.language.ps_ppo.importance import gradient_size, reward_uncertainty
from fedsim.clients.language.ps_ppo.objective import prefix_loss

__all__ = ["draw_cutoffs", "gradient_size", "keep_probabilities", "prefix_loss", "reward_uncertainty"]
