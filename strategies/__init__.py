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
    "xfedalign": Entry(
        "fedsim.strategies.xfedalign:XFedAlign", "Feature importances that agree across sites (Wasif et al. 2026)"
    ),
    "local-xai": Entry("fedsim.strategies.xfedalign:LocalXai", "A baseline: each site's own integrated gradients"),
    "fedattr-agg": Entry(
        "fedsim.strategies.xfedalign:FedAttrAgg", "A baseline: the median of the sites' integrated gradients"
    ),
    "fed-xai": Entry("fedsim.strategies.xfedalign:FedXai", "A baseline: a sparse linear model that explains itself"),
}


def __getattr__(name: str) -> Any:
    return exported(REGISTRY, __name__, name)
