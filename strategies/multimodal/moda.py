"""MoDA with a gate of each client's own. The paper has no server, so this is our choice."""

from fedsim import Model
from fedsim.clients.multimodal.moda.network import GATE
from fedsim.strategies.fedper import SharedLayers


class PersonalGate(SharedLayers):
    """Averages only the LoRA adapter of MoDA (Barrios et al. 2026). Each client keeps its own, far larger, gate."""

    client = "moda"

    def choose_personal(self, model: Model) -> list[str]:
        return [name for name in model.names if name.startswith(GATE)]
