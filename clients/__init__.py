"""The client half of each method."""

from typing import Any

from fedsim.registry import Entry, exported

REGISTRY = {
    "supervised": Entry("fedsim.base.client:Client", "Gradient descent on the client's rows"),
    "proximal": Entry("fedsim.clients.proximal:ProximalClient", "FedProx's client"),
    "scaffold": Entry("fedsim.clients.scaffold:ScaffoldClient", "SCAFFOLD's client, which keeps a control variate"),
    "local": Entry("fedsim.clients.local:LocalClient", "Trains a model of its own, and sends nothing"),
    "adapter": Entry("fedsim.clients.adapters:AdapterClient", "Trains a LoRA adapter, beside frozen ones"),
    "routed-adapter": Entry("fedsim.clients.adapters:RoutedClient", "Mixes LoRA adapters with a router"),
    "dual-adapter": Entry("fedsim.clients.adapters:DualClient", "Trains a global LoRA adapter, then a private one"),
    "independence": Entry(
        "fedsim.clients.independence.client:IndependenceClient", "Summarises its rows for a test of independence"
    ),
    "dsgd": Entry("fedsim.clients.dsgd:DsgdClient", "Keeps its own model, and mixes it with its neighbours'"),
    "gradient-tracking": Entry(
        "fedsim.clients.gradient_tracking:TrackingClient", "As dsgd, with its gradient corrected towards the mean"
    ),
    "klevel": Entry("fedsim.clients.klevel.client:KLevelClient", "One node of a K-level problem"),
    "sparse": Entry("fedsim.clients.sparse:SparseClient", "Adds an L1 penalty on the weight matrices"),
}


def __getattr__(name: str) -> Any:
    return exported(REGISTRY, __name__, name)
