"""One shared space for many encoders: Achara et al. 2026 (arXiv:2602.06205)."""

from fedsim.clients.multimodal.gcpa.correction import Recipe
from fedsim.clients.multimodal.gcpa.encoding import encode
from fedsim.clients.multimodal.gcpa.universe import Universe

__all__ = ["Recipe", "Universe", "encode"]
