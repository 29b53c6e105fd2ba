"""The file that a run leaves: the clusters, the mark's settings and the codec. It holds no key."""

import json
import os
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import safetensors.torch
import torch

from fedsim import InputError
from fedsim.clients.multimodal.audio_watermark.bigram import Bigram
from fedsim.clients.multimodal.audio_watermark.clusters import counts_from_json, counts_to_json
from fedsim.clients.multimodal.audio_watermark.codecs import CODECS, Checked, PretrainedCodec
from fedsim.clients.multimodal.audio_watermark.mark import Tokens, Watermark
from fedsim.clients.multimodal.audio_watermark.mel import MelCodec
from fedsim.clients.multimodal.audio_watermark.requantizing import TOLERANCE, requantize
from fedsim.clients.multimodal.audio_watermark.sound import Samples, read_wav
from fedsim.clients.multimodal.audio_watermark.trials import NO_KEY
from fedsim.toolkit.options import Choice, brief, configure, describe, find_code, read_document

FILE = "watermark.safetensors"
_FORMAT, _SETTINGS = 1, ("gamma", "delta", "context")


@dataclass(frozen=True)
class Saved:
    codec: Checked
    generator: Bigram | None
    """The stand-in, unless the run had the user's own generator."""
    _keyless: Watermark

    def watermark(self, key: bytes) -> Watermark:
        """The watermark with this key."""
        return replace(self._keyless, key=key)

    def encode(self, path: str | os.PathLike[str]) -> Tokens:
        """The tokens of a WAV file, for `Watermark.detect`."""
        return self.codec.encode(read_wav(path, self.codec.sample_rate))

    def marked(self, path: str | os.PathLike[str], key: bytes, tolerance: float = TOLERANCE) -> Samples:
        """Watermark a WAV file, and return its samples at the codec's sample rate."""
        samples = read_wav(path, self.codec.sample_rate)
        tokens = requantize(self.watermark(key), self.codec.distances(samples), tolerance)
        return self.codec.decode(tokens)[: len(samples)]

    def write(self, folder: Path, codec_block: dict[str, Any]) -> None:
        inner, mark = self.codec.inner, self._keyless
        tensors = {"clusters": torch.tensor(mark.clusters)} | (inner.codebook if isinstance(inner, MelCodec) else {})
        if self.generator:
            for stream, counts in enumerate(counts_to_json(self.generator.successions)):
                tensors[f"successions.{stream}"] = torch.tensor(counts, dtype=torch.int64)
        pinned = {"revision": inner.source.revision} if isinstance(inner, PretrainedCodec) else {}
        settings = {"format": _FORMAT, "codec": codec_block | pinned} | {key: getattr(mark, key) for key in _SETTINGS}
        (folder / FILE).write_bytes(safetensors.torch.save(tensors, {"watermark": json.dumps(settings)}))


def load(run: str | os.PathLike[str], codec: Any = None) -> Saved:
    """Open the clusters and codec that a run of `audio-watermark` saved.

    Args:
        run: The run's folder, or its `watermark.safetensors`.
        codec: Your own codec, if the run had one, because code that the file names is never run. Give an object, or
            `./file.py:Name`, which gets the options that it had in the run.

    Returns:
        An object whose `watermark(key)` gives a `Watermark`, `encode(path)` gives a WAV file's tokens, and
        `marked(path, key)` gives a watermarked copy of its samples.

    Raises:
        InputError: If the file is missing or damaged, or does not fit the codec.
    """
    path = Path(run, FILE) if os.path.isdir(run) else Path(run)
    if not os.path.isfile(path):
        raise InputError(f"{path}: there is no such file. Name the folder of a finished run of audio-watermark.")
    try:
        return _load(path, codec)
    except (safetensors.SafetensorError, OSError, LookupError, TypeError, ValueError, RecursionError) as error:
        raise InputError(f"{path}: it is not a watermark of this version ({describe(error)}). Copy it again.") from None


def _load(path: Path, given: Any) -> Saved:
    with safetensors.safe_open(path, "pt") as file:
        settings, tensors = json.loads(file.metadata()["watermark"]), dict(safetensors.torch.load_file(path))
    if settings["format"] != _FORMAT:
        raise ValueError(f"its format is {brief(settings['format'])}")
    mark = Watermark(tensors["clusters"].numpy(), NO_KEY, *(settings[key] for key in _SETTINGS))
    block = Choice.model_validate(settings["codec"])
    if given is None and block.name not in CODECS:
        raise InputError(f"{path}: it was made with the codec {brief(block.name)}. Name that again, as with --codec.")
    inner = given
    if given is None or isinstance(given, str | type):
        code = find_code("codec", given or block.name, Path.cwd(), "codec", CODECS)
        inner = configure("codec", code, block, read_document({})).build()
    if isinstance(inner, MelCodec):
        inner = inner.with_codebook({name: tensors[name] for name in ("centroids", "spectra")})
    codec = Checked(inner)
    if codec.vocabulary != mark.vocabulary or codec.streams < mark.streams:
        raise InputError(
            f"{path}: it has {mark.streams} streams of {mark.vocabulary} tokens, and the codec {codec.streams} of "
            f"{codec.vocabulary}. Name the codec of the run."
        )
    if "successions.0" not in tensors:
        return Saved(codec, None, mark)
    successions = [tensors[f"successions.{stream}"].tolist() for stream in range(codec.streams)]
    return Saved(codec, Bigram(counts_from_json(successions, codec.vocabulary)), mark)
