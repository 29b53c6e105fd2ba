"""A watermark on clusters of audio tokens: Milis, Qin, Wu and Huang 2026 (arXiv:2605.25967)."""

from fedsim.clients.multimodal.audio_watermark.clusters import count_pairs, find_clusters, match_rate
from fedsim.clients.multimodal.audio_watermark.keys import create_key, read_key
from fedsim.clients.multimodal.audio_watermark.mark import Detection, Watermark, attribute
from fedsim.clients.multimodal.audio_watermark.requantizing import requantize
from fedsim.clients.multimodal.audio_watermark.saved import load

__all__ = [
    "Detection",
    "Watermark",
    "attribute",
    "count_pairs",
    "create_key",
    "find_clusters",
    "load",
    "match_rate",
    "read_key",
    "requantize",
]
