"""Local scores and the branch-and-cut trees that they build (Cheng and Basu 2026)."""

from fedsim.clients.optimization.branch_and_cut import families, scores
from fedsim.clients.optimization.branch_and_cut.appraisal import appraise
from fedsim.clients.optimization.branch_and_cut.gomory import gomory_cuts
from fedsim.clients.optimization.branch_and_cut.mps import read_mps
from fedsim.clients.optimization.branch_and_cut.node import Node
from fedsim.clients.optimization.branch_and_cut.problem import Cuts, Problem
from fedsim.clients.optimization.branch_and_cut.tree import NodeLimit, solve

__all__ = ["Cuts", "Node", "NodeLimit", "Problem", "appraise", "families", "gomory_cuts", "read_mps", "scores", "solve"]
