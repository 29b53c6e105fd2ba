"""A penalty against the dimensional collapse of a codebook, and its spectrum: Zhang et al. 2026."""

from fedsim.clients.multimodal.vq_spectrum.quantizer import Quantizer
from fedsim.clients.multimodal.vq_spectrum.spectrum import Spectrum, spectrum_penalty

__all__ = ["Quantizer", "Spectrum", "spectrum_penalty"]
