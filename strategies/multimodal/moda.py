"""MoDA with a gate of each client's own. The paper has no server, so this is our choice."""

from fedsim import Model
from fedsim.clients.multimodal.moda.network import GATE
from fedsim.strategies.fedper import SharedLayers


class PersonalGate(SharedLayers):
    """Only the adapter is averaged. The gate, which is far larger, never travels."""

    client = "moda"

    def choose_personal(self, model: Model) -> list[str]:
        return [name for name in model.names if name.startswith(GATE)]
