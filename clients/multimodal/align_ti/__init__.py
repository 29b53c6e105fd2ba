"""Align-TI: distillation through token interactions (Chen et al. 2026, arXiv:2602.09483)."""

from fedsim.clients.multimodal.align_ti.terms import distillation_terms
from fedsim.clients.multimodal.align_ti.transitions import ribbon
from fedsim.clients.multimodal.feeding import Fed, Lines

__all__ = ["Fed", "Lines", "distillation_terms", "ribbon"]
