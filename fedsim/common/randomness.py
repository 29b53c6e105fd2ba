"""Keyed randomness: every draw follows from (seed, purpose, client, round), so no draw shifts another."""

import os
import random
import secrets
import threading
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from hashlib import sha256
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.random.bit_generator import ISeedSequence
from numpy.typing import NDArray

if TYPE_CHECKING:
    from torch import Generator, nn


class _Key(ISeedSequence):
    """Seeds a generator straight from a digest; numpy's own mixing would cost more than a small client's round."""

    def __init__(self, seed: int, purpose: str, client: str, round: int) -> None:
        # A site is the same site in any letter case.
        self.digest = sha256(repr((seed, purpose, client.casefold(), round)).encode()).digest()

    def generate_state(self, n_words: int, dtype: Any = np.uint32) -> Any:
        return np.frombuffer(self.digest, dtype, count=n_words)


def stream(seed: int, purpose: str, client: str = "", round: int = 0) -> np.random.Generator:
    """Make a numpy generator that depends only on these four values, so that no other draw can shift it.

    Args:
        seed: The scenario's seed.
        purpose: Any words that tell this use from the others.
        client: The client's name, for a draw that belongs to one.
        round: The round's number, for a draw that belongs to one.

    Examples:
        >>> from fedsim.toolkit.randomness import stream
        >>> stream(0, "noise", "north", 3).random() == stream(0, "noise", "north", 3).random()
        True
    """
    key: Any = _Key(seed, purpose, client, round)
    return np.random.Generator(np.random.PCG64(key))


def keys_of(seed: int, purpose: str, clients: Iterable[str]) -> NDArray[np.uint64]:
    """A random word for each client, for `scrambled`. It costs a tenth of a `stream`, which counts for a million."""
    return np.frombuffer(b"".join(_Key(seed, purpose, client, 0).digest[:8] for client in clients), "<u8")


def scrambled(keys: NDArray[np.uint64], counters: NDArray[np.int64]) -> NDArray[np.uint64]:
    """Each key's draw of that number, from the generator SplitMix64 of Steele et al. 2014."""
    words = keys + (counters + 1).astype(np.uint64) * np.uint64(0x9E3779B97F4A7C15)
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB), (31, 1)):
        words = (words ^ (words >> np.uint64(shift))) * np.uint64(factor)
    return words


class SecretSeed(int):
    """A seed that nobody can guess. Its holder stores it as `hex`, so that a resumed run draws the same."""

    @classmethod
    def create(cls) -> "SecretSeed":
        return cls(secrets.randbits(256))


class Secret:
    """Draws from the operating system's cryptographic generator, for what a seed would give away."""

    def random(self, size: int) -> NDArray[np.float64]:
        """Uniform, strictly between 0 and 1."""
        bits = np.frombuffer(os.urandom(8 * size), np.uint64) >> np.uint64(12)
        return np.asarray((bits + 0.5) / 2**52, np.float64)

    def standard_normal(self, size: int) -> NDArray[np.float64]:
        """A sum of four draws, because the gaps between one draw's possible values can show what it was added to."""
        from scipy.special import ndtri

        return np.asarray(sum(ndtri(self.random(size)) for _ in range(4)) / 2, np.float64)


NoiseSource = np.random.Generator | Secret


class _Scope(threading.local):
    is_borrowed = False
    parked: Any = None
    """Inside `secret_globals`, the states of whichever generators are not in use: the seed's, or the secret's."""
    depth = 0
    """How many forward passes are under way there."""
    generator: "Generator | None" = None
    """Inside `keyed_thread`, what stands in for torch's global generator."""


_scope = _Scope()
_TWISTER_WORDS, _TWISTER_OFFSET = 624, 24
"""Torch's CPU generator stores this many 32-bit words, each in 8 bytes, after a header of this many bytes."""


def _accelerators() -> list[Any]:
    """The modules of torch whose devices have a generator of their own."""
    import torch

    return [torch.cuda] if torch.cuda.is_initialized() else [torch.mps] if torch.backends.mps.is_available() else []


def _get_states() -> Any:
    import torch  # here, so that `stream` loads without it

    devices = [(device, device.get_rng_state()) for device in (torch, *_accelerators())]
    return devices, np.random.get_state(), random.getstate()


def _set_states(states: Any) -> None:
    devices, numpy_state, python_state = states
    for device, state in devices:
        device.set_rng_state(state)
    np.random.set_state((numpy_state[0], numpy_state[1].tolist(), *numpy_state[2:]))  # a list is thrice as quick
    random.setstate(python_state)


def _torch_seed(rng: np.random.Generator) -> int:
    """A key's first draw. Whatever stands in for a global generator starts from it too, and so draws the same."""
    return int(rng.integers(2**63))


def _seed_globals(seed: int, purpose: str, client: str, round: int) -> None:
    import torch

    rng = stream(seed, purpose, client, round)
    number = _torch_seed(rng)
    torch.default_generator.manual_seed(number)
    for device in _accelerators():
        device.manual_seed(number)
    np.random.seed([number % 2**32, number >> 32])
    random.seed(number)
    if isinstance(seed, SecretSeed):  # torch keeps only 32 bits of a seed, few enough to try them all
        state, words = torch.get_rng_state(), rng.integers(2**32, size=(3, _TWISTER_WORDS), dtype=np.uint64)
        state.numpy()[_TWISTER_OFFSET : _TWISTER_OFFSET + words[0].nbytes] = words[0].view(np.uint8)
        torch.set_rng_state(state)
        np.random.seed(words[1].astype(np.uint32))
        random.seed(words[2].tobytes())


@contextmanager
def _putting_back(is_borrowed: bool) -> Iterator[None]:
    states, before, _scope.is_borrowed = _get_states(), _scope.is_borrowed, is_borrowed
    try:
        yield
    finally:
        _scope.is_borrowed = before
        _set_states(states)


def borrowed_globals() -> AbstractContextManager[None]:
    """For our own code, which draws only inside `keyed_globals`. The generators are put back once, at the end."""
    return _putting_back(is_borrowed=True)


@contextmanager
def keyed_globals(seed: int, purpose: str, client: str = "", round: int = 0) -> Iterator[None]:
    """Inside this block, seed the global generators of torch, numpy and Python. They are restored afterwards.

    Use it around code that takes no generator. The arguments are those of `stream`.
    """
    outer = _scope.is_borrowed, _scope.parked, _scope.depth, _scope.generator
    with nullcontext() if _scope.is_borrowed else _putting_back(is_borrowed=False):
        _seed_globals(seed, purpose, client, round)
        # The foreign code does need its generators back from any block inside this one.
        _scope.is_borrowed, _scope.parked, _scope.depth, _scope.generator = False, None, 0, None
        try:
            yield
        finally:
            _scope.is_borrowed, _scope.parked, _scope.depth, _scope.generator = outer


@contextmanager
def keyed_device(seed: int, purpose: str, client: str = "", round: int = 0) -> Iterator[None]:
    """For a thread that has a GPU to itself: seed that one's generator as `keyed_globals` does, and no other."""
    for device in _accelerators():
        device.manual_seed(_torch_seed(stream(seed, purpose, client, round)))
    yield


@contextmanager
def keyed_thread(seed: int, purpose: str, client: str = "", round: int = 0) -> Iterator[None]:
    """Give this thread a generator that draws what torch's global one would under `keyed_globals`.

    A secret seed gives it none, because torch would keep too few of its bits.
    """
    import torch

    number, outer = _torch_seed(stream(seed, purpose, client, round)), _scope.generator
    _scope.generator = None if isinstance(seed, SecretSeed) else torch.Generator().manual_seed(number)
    try:
        yield
    finally:
        _scope.generator = outer


def thread_generator() -> "Generator | None":
    return _scope.generator


@contextmanager
def secret_globals(secret: SecretSeed, seed: int, purpose: str, client: str = "", round: int = 0) -> Iterator[None]:
    """The global generators follow `secret`, except in a `forward_pass`, which draws as under `keyed_globals`."""
    with keyed_globals(seed, purpose, client, round):
        _scope.parked = _get_states()
        _seed_globals(secret, purpose, client, round)
        yield


@contextmanager
def forward_pass() -> Iterator[None]:
    """Inside this block, the global generators follow the seed even at a real site, where they are otherwise secret.

    Use it around a call of the network, so that dropout gives the same model in a deployment as in a simulation.
    """
    _enter_forward_pass()
    try:
        yield
    finally:
        _leave_forward_pass()


def mark_forward_passes(module: "nn.Module") -> None:
    """For code that calls the network itself."""
    module.register_forward_pre_hook(_enter_forward_pass)
    module.register_forward_hook(_leave_forward_pass, always_call=True)


def _enter_forward_pass(*_: object) -> None:
    _scope.depth += 1
    if _scope.depth == 1:
        _swap_with_parked()


def _leave_forward_pass(*_: object) -> None:
    _scope.depth -= 1
    if _scope.depth == 0:
        _swap_with_parked()


def _swap_with_parked() -> None:
    if (parked := _scope.parked) is not None:
        _scope.parked = _get_states()
        _set_states(parked)


def globals_position(with_devices: bool = True) -> object:
    """A value that changes whenever one of the global generators is drawn from."""
    import torch

    numpy_state: Any = np.random.get_state()
    devices = [torch.get_rng_state(), *(device.get_rng_state() for device in _accelerators() if with_devices)]
    return [state.numpy().tobytes() for state in devices], numpy_state[1].tobytes(), numpy_state[2:], random.getstate()
