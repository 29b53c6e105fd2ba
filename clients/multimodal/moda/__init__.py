"""MoDA: a channel gate on visual tokens, guided by the question (Barrios et al. 2026, arXiv:2506.01850)."""

from fedsim.clients.multimodal.moda.attaching import attached, load
from fedsim.clients.multimodal.moda.gate import Gate

__all__ = ["Gate", "attached", "load"]
