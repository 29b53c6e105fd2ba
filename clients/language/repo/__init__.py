"""RePO: preference learning by regret (Kim et al. 2026, arXiv:2606.09124)."""

from fedsim.clients.language.repo.regret import log_ratio, negative_regret, preference_loss

__all__ = ["log_ratio", "negative_regret", "preference_loss"]
