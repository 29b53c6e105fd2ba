"""The client half of each method."""

from typing import Any

from fedsim.registry import Entry, exported

REGISTRY = {
    "supervised": Entry("fedsim.base.client:Client", "Gradient descent on the client's rows"),
    "proximal": Entry("fedsim.clients.proximal:ProximalClient", "FedProx's client"),
    "scaffold": Entry("fedsim.clients.scaffold:ScaffoldClient", "SCAFFOLD's client, which keeps a control variate"),
    "local": Entry("fedsim.clients.local:LocalClient", "Trains a model of its own, and sends nothing"),
    "sparse": Entry("fedsim.clients.sparse:SparseClient", "Adds an L1 penalty on the weight matrices"),
}


def __getattr__(name: str) -> Any:
    return exported(REGISTRY, __name__, name)
