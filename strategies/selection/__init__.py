"""Ways to choose a round's clients. Each wraps the scenario's strategy, and replaces its `select`."""

from fedsim.common.registry import Entry

REGISTRY = {
    "uniform": Entry("fedsim.strategies.selection.uniform:Uniform", "Every available client is equally likely"),
    "size": Entry("fedsim.strategies.selection.by_size:BySize", "In proportion to training rows (Li et al. 2020)"),
    "power-of-choice": Entry(
        "fedsim.strategies.selection.power_of_choice:PowerOfChoice",
        "The sampled clients with the highest loss (Cho et al. 2022)",
    ),
    "oort": Entry(
        "fedsim.strategies.selection.oort:Oort", "Prefers clients with useful data and fast devices (Lai et al. 2021)"
    ),
}
