"""SPARD: fine-tuning that keeps a policy (Chen et al. 2026, arXiv:2605.28030)."""

from fedsim.clients.language.spard.projection import Constraint
from fedsim.clients.language.spard.selection import relevance, select_diverse

__all__ = ["Constraint", "relevance", "select_diverse"]
