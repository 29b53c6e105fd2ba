"""Online inverse linear optimization over M-convex sets: Oki and Sakaue 2026 (arXiv:2602.01682)."""

from fedsim.clients.optimization.inverse.learner import Learner, mistake_bound
from fedsim.clients.optimization.inverse.sets import Allocations, FeasibleSet, Groups, SpanningTrees, Subsets

__all__ = ["Allocations", "FeasibleSet", "Groups", "Learner", "SpanningTrees", "Subsets", "mistake_bound"]
