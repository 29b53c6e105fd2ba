"""FedIT (Ren et al. 2026) and its baselines. The plain function loads without torch."""

from fedsim.strategies.fedit.plain import IndependenceResult, independence_test

__all__ = ["IndependenceResult", "independence_test"]
