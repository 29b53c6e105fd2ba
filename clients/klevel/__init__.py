"""A node of decentralized K-level optimization, after Zhang et al. 2026. Subclass `Problem` to state your own."""

from fedsim.clients.klevel.problem import Level, Problem

__all__ = ["Level", "Problem"]
