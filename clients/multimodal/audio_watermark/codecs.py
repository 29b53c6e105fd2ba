"""What a codec must offer, the neural ones of transformers, and a check on what any of them returns."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import lru_cache
from itertools import islice
from numbers import Integral
from typing import Annotated, Any, Protocol

import numpy as np
import torch
from numpy.typing import NDArray
from pydantic import Field

from fedsim import InputError, SettingError
from fedsim.clients.multimodal.audio_watermark.mark import Tokens
from fedsim.clients.multimodal.audio_watermark.residuals import distances_by_stream, last_of_encoder
from fedsim.clients.multimodal.audio_watermark.sound import RATES, Samples
from fedsim.toolkit.options import Entry, NameOrPath, blaming, brief
from fedsim.toolkit.pretrained import ModelSource, find_source

KEY = "strategy.codec"
CODECS = {
    "mel": Entry("fedsim.clients.multimodal.audio_watermark.mel:MelCodec", "A small one, fitted to the recordings"),
    "pretrained": Entry(f"{__name__}:PretrainedCodec", "Mimi, EnCodec or DAC, from the hub or a folder"),
}
_RANGES = {"sample_rate": RATES, "streams": range(1, 65), "vocabulary": range(2, 2**17 + 1)}


class Codec(Protocol):
    """The interface of a codec. To mark existing recordings, it also needs `distances`, as in `Checked`."""

    @property
    def sample_rate(self) -> int: ...

    @property
    def streams(self) -> int: ...

    @property
    def vocabulary(self) -> int:
        """Tokens in each stream."""

    def encode(self, samples: Samples) -> Any:
        """Encode mono samples as one row of tokens per stream."""

    def decode(self, tokens: Tokens) -> Any: ...


@dataclass(frozen=True)
class Checked:
    """Wraps any codec. It converts results to arrays, and raises a clear error if their form is wrong."""

    inner: Codec

    def __post_init__(self) -> None:
        for name, allowed in _RANGES.items():
            if not isinstance(value := getattr(self.inner, name, None), Integral) or int(value) not in allowed:
                problem = f"its `{name}` is {brief(value)}. Make it a whole number from {allowed[0]} to {allowed[-1]}."
                raise SettingError(KEY, problem)

    @property
    def sample_rate(self) -> int:
        return int(self.inner.sample_rate)

    @property
    def streams(self) -> int:
        return int(self.inner.streams)

    @property
    def vocabulary(self) -> int:
        return int(self.inner.vocabulary)

    def encode(self, samples: Samples) -> Tokens:
        with blaming(KEY, "encoding"), torch.no_grad():
            return self.as_tokens(self.inner.encode(samples), KEY)

    def decode(self, tokens: Tokens) -> Samples:
        with blaming(KEY, "decoding"), torch.no_grad():
            return as_samples(self.inner.decode(tokens), KEY)

    def distances(self, samples: Samples) -> Iterator[NDArray[np.floating]]:
        """For each stream, the squared distance from each frame to each token. The nearest are what `encode` gives."""
        if not hasattr(self.inner, "distances"):
            problem = "it has no method `distances`, which marking a recording needs."
            raise SettingError(KEY, f"{problem} Add one that gives an array of (frames, tokens) for each stream.")
        wanted = f"Return {self.streams} arrays of shape (frames, {self.vocabulary}), of finite numbers from 0 up."
        frames = []
        with blaming(KEY, "measuring distances"):
            for own in map(_as_array, self.inner.distances(samples)):
                if own.shape[1:] != (self.vocabulary,) or not own.size or not (np.isfinite(own) & (own >= 0)).all():
                    raise SettingError(KEY, f"it gave invalid distances, of shape {own.shape}. {wanted}")
                frames.append(len(own))
                yield own
        if len(frames) != self.streams or len(set(frames)) != 1:
            raise SettingError(KEY, f"it gave distances for streams of {brief(frames)} frames. {wanted}")

    def as_tokens(self, made: Any, key: str) -> Tokens:
        """Check tokens and convert them to an array. Errors name `key`, the setting whose code made them."""
        tokens = np.atleast_2d(_as_array(made))
        if tokens.ndim != 2 or len(tokens) != self.streams or not tokens.size or tokens.dtype.kind not in "iu":
            wanted = f"Return whole numbers of shape ({self.streams}, frames)."
            raise SettingError(key, f"it gave {tokens.dtype} tokens of shape {tokens.shape}. {wanted}")
        if tokens.min() < 0 or tokens.max() >= self.vocabulary:
            wanted = f"Keep them from 0 to {self.vocabulary - 1}."
            raise SettingError(key, f"it gave tokens from {tokens.min()} to {tokens.max()}. {wanted}")
        return tokens.astype(np.int64)


def as_samples(made: Any, key: str) -> Samples:
    samples = np.atleast_1d(_as_array(made).squeeze())
    if samples.ndim != 1 or not samples.size or samples.dtype.kind != "f" or not np.isfinite(samples).all():
        found = f"{samples.dtype} of shape {samples.shape}"
        raise SettingError(key, f"it gave audio as {found}. Return one channel of finite floats.")
    return samples.astype(np.float32)


def _as_array(made: Any) -> Any:
    return made.numpy(force=True) if isinstance(made, torch.Tensor) else np.asarray(made)


class PretrainedCodec:
    """Mimi, EnCodec or DAC from transformers, on the CPU, with the first `streams` of its residual codebooks."""

    def __init__(
        self,
        path: Annotated[NameOrPath, Field(description="A name on the hub, such as kyutai/mimi, or a folder.")],
        streams: Annotated[int, Field(ge=1, description="The number of streams that the generator writes.")] = 8,
        revision: Annotated[str | None, Field(description="A commit on the hub.")] = None,
    ) -> None:
        with _blaming_codec():
            self.source = find_source(path, revision)
            config = self.source.config()
        self._kind, self.streams = config.model_type, streams
        if self._kind not in ("mimi", "encodec", "dac"):
            raise InputError(f"{KEY}: {path} is a {self._kind}, not a Mimi, EnCodec or DAC. Wrap it in a class.")
        if getattr(config, "audio_channels", 1) != 1 or getattr(config, "chunk_length_s", None):
            raise InputError(f"{KEY}: {path} works in stereo or in chunks. Wrap it in a class that takes mono.")
        if streams > (most := config.n_codebooks if self._kind == "dac" else config.num_quantizers):
            raise SettingError(f"{KEY}.streams", f"it is {streams}, but {path} has {most}. Lower it.")
        self.sample_rate, self.vocabulary = config.sampling_rate, config.codebook_size

    def encode(self, samples: Samples) -> Any:
        network, x = _network(self.source), torch.tensor(samples)[None, None]
        if self._kind == "encodec":
            return network.encode(x, bandwidth=max(network.config.target_bandwidths)).audio_codes[0, 0, : self.streams]
        if self._kind == "dac":
            padded = torch.nn.functional.pad(x, (0, -len(samples) % network.config.hop_length))
            return network.encode(padded, n_quantizers=self.streams).audio_codes[0]
        return network.encode(x, num_quantizers=self.streams).audio_codes[0]

    @torch.no_grad()
    def distances(self, samples: Samples) -> Iterator[torch.Tensor]:
        network, latents = _network(self.source), []
        with last_of_encoder(network).register_forward_hook(lambda _, inputs, output: latents.append(output)):
            self.encode(samples)
        yield from islice(distances_by_stream(network, latents[0]), self.streams)

    def decode(self, tokens: Tokens) -> Any:
        codes = torch.tensor(tokens)[None]
        inputs = {"audio_codes": codes[None], "audio_scales": [None]} if self._kind == "encodec" else {}
        return _network(self.source).decode(**inputs or {"audio_codes": codes}).audio_values


@lru_cache(maxsize=1)
def _network(source: ModelSource) -> Any:
    from transformers import AutoModel

    with _blaming_codec():
        return source.read(AutoModel, "weights", dtype=torch.float32, use_safetensors=True).eval()


@contextmanager
def _blaming_codec() -> Iterator[None]:
    try:
        yield
    except SettingError as error:
        raise SettingError(error.key.replace("model", KEY), str(error).partition(": ")[2]) from error
