"""SPARD: fine-tuning that keeps a policy (Chen et al. 2026, arXiv:2605.28030)."""

from fedsim.clients.language.spard.projection import Constraint
from fedsim.clients.language.spard.selection import centred, relevance, select_diverse

__all__ = ["Constraint", "centred", "relevance", "select_diverse"]
