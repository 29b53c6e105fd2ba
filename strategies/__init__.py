"""The server half of each method. `from fedsim.strategies import FedAvg` loads only that one."""

from typing import TYPE_CHECKING, Any

from fedsim.registry import Entry, exported

if TYPE_CHECKING:
    from fedsim.strategies.fedavg import FedAvg as FedAvg

REGISTRY = {
    "fedavg": Entry("fedsim.strategies.fedavg:FedAvg", "The mean update, weighted by examples (McMahan et al. 2017)"),
    "fedprox": Entry(
        "fedsim.strategies.fedprox:FedProx", "FedAvg with a pull towards the global model (Li et al. 2020)"
    ),
    "scaffold": Entry(
        "fedsim.strategies.scaffold:Scaffold", "Control variates against drift (Karimireddy et al. 2020)"
    ),
    "local": Entry("fedsim.strategies.local:Local", "A reference: each client alone"),
    "centralized": Entry("fedsim.strategies.centralized:Centralized", "A reference: all the clients' rows pooled"),
    "dsgd": Entry("fedsim.strategies.dsgd:Dsgd", "No server: train, then mix with the neighbours (Lian et al. 2017)"),
    "gradient-tracking": Entry(
        "fedsim.strategies.gradient_tracking:GradientTracking", "No server: follow the network's mean gradient"
    ),
    "klevel": Entry(
        "fedsim.strategies.klevel.strategy:KLevel", "Nested problems over a graph (after Zhang et al. 2026)"
    ),
}


def __getattr__(name: str) -> Any:
    return exported(REGISTRY, __name__, name)
