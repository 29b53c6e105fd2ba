"""Secure aggregation: Bonawitz et al. 2017 (eprint.iacr.org/2017/281), for an honest-but-curious server.

    advertise   a site sends two fresh public keys
    share       it sends every other site, encrypted, shares of its mask key and of its own mask's seed
    mask        it sends its vector plus its own mask, plus or minus a mask agreed with each other site
    unmask      it gives up its share of the seed of each site that sent a vector, or else of that site's mask key

The pairs' masks cancel in the sum, and the shares (Shamir 1979) remove the rest. Every secret comes from the
operating system.
"""

import base64
import json
import math
import os
import secrets
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from hashlib import sha256
from typing import Any

import numpy as np
from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey, X25519PublicKey
from cryptography.hazmat.primitives.ciphers import Cipher, algorithms, modes
from cryptography.hazmat.primitives.ciphers.aead import AESGCM
from cryptography.hazmat.primitives.hashes import SHA256
from cryptography.hazmat.primitives.kdf.hkdf import HKDF

from fedsim.transforms.privacy.ring import Words, add

ADVERTISE, SHARE, MASK, UNMASK = PHASES = "advertise", "share", "mask", "unmask"
MOST_SITES = 1000
"""Each site's work grows with the number of sites, so the whole grows with its square."""

Message = dict[str, Any]
Ask = Callable[[str, dict[str, Message]], Iterable[tuple[str, Any]]]
"""Sends one phase's message to each site, and gives the sites that reply with their replies."""

_NONCE = bytes(12)  # each key encrypts one message
_KEYS = "_box_key", "_mask_key"
SHARE_BYTES = 33
_BOX_BYTES = 2 * SHARE_BYTES + 16


class SumFailed(Exception):
    """Secure aggregation could not finish. The server has learnt nothing about any site's vector."""


def least_sites(share: float, sites: int) -> int:
    """Compute the threshold: at least two sites, and over half, so that two groups cannot unmask one site together."""
    return max(math.ceil(share * sites - 1e-9), sites // 2 + 1, 2)


class Member:
    """One site in one sum. It answers each phase once and in order, because a mask used twice hides nothing."""

    def __init__(self, name: str, words: Words, share: float) -> None:
        """`share` is the lowest threshold that this site accepts."""
        self._name, self._words, self._share = name, words, share
        self._box_key, self._mask_key = (X25519PrivateKey.from_private_bytes(os.urandom(32)) for _ in range(2))
        self._seed = os.urandom(32)
        self._phases = iter(PHASES)

    def __getstate__(self) -> dict[str, Any]:
        """A simulated site is pickled to move between workers, but the library's key objects cannot be."""
        return vars(self) | {name: vars(self)[name].private_bytes_raw() for name in _KEYS}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state | {name: X25519PrivateKey.from_private_bytes(state[name]) for name in _KEYS})

    def advertise(self) -> Message:
        self._enter(ADVERTISE)
        return self._public()

    def share(self, message: Message) -> Message:
        self._enter(SHARE)
        self._keys: dict[str, Message] = message["keys"]
        self._threshold: int = message["threshold"]
        if self._keys.get(self._name) != self._public():
            raise ValueError("the keys are not those of the secure aggregation in progress")
        if not least_sites(self._share, len(self._keys)) <= self._threshold <= len(self._keys) <= MOST_SITES:
            raise ValueError("the threshold does not fit this site's privacy.threshold and the number of sites")
        points = _points(self._keys)
        secrets = self._mask_key.private_bytes_raw(), self._seed
        pairs = zip(*(split_secret(secret, self._threshold, points.values()) for secret in secrets), strict=True)
        shares = {
            site: b"".join(s.to_bytes(SHARE_BYTES) for s in pair) for site, pair in zip(points, pairs, strict=True)
        }
        self._held = {self._name: shares.pop(self._name)}
        self._agreed = {site: _agree(self._box_key, self._keys[site]["box"]) for site in shares}
        return {site: _text(self._box(site, self._name, site).encrypt(_NONCE, shares[site], None)) for site in shares}

    def mask(self, message: Message) -> Words:
        """Mask the vector. `message` has the encrypted shares that the other remaining sites made for this one."""
        self._enter(MASK)
        self._require(len(message) + 1)
        masked = add(self._words, _expand(self._seed, self._words.shape))
        for site, box in message.items():
            try:
                self._held[site] = self._box(site, site, self._name).decrypt(_NONCE, _bytes(box), None)
            except InvalidTag:
                raise ValueError(f"the shares from {site} do not decrypt") from None
            shared = _pair_mask(self._mask_key, self._keys[site]["mask"], masked.shape)
            masked = add(masked, shared, 1 if self._name < site else -1)
        del self._words
        return masked

    def unmask(self, message: Message) -> Message:
        """Reveal one of the two shares held for each site. Both together would expose that site's vector."""
        self._enter(UNMASK)
        senders = set(message["senders"])
        if self._name not in senders or not senders <= self._held.keys():
            raise ValueError("the senders are not those of the secure aggregation in progress")
        self._require(len(senders))
        return {
            site: _text(both[SHARE_BYTES:] if site in senders else both[:SHARE_BYTES])
            for site, both in self._held.items()
        }

    def _enter(self, phase: str) -> None:
        if next(self._phases, None) != phase:
            self._phases = iter(())
            raise ValueError(f"the phase {phase!r} of secure aggregation is repeated or out of turn")

    def _require(self, sites: int) -> None:
        if sites < self._threshold:
            self._phases = iter(())
            raise ValueError("fewer sites remain than the threshold")

    def _public(self) -> Message:
        """The seed's digest lets the server notice a wrong share."""
        keys = {"box": _public_text(self._box_key), "mask": _public_text(self._mask_key)}
        return keys | {"seed": _text(sha256(self._seed).digest())}

    def _box(self, other: str, sender: str, receiver: str) -> AESGCM:
        return AESGCM(_derive(self._agreed[other], "box", sender, receiver))


def add_up(sites: Sequence[str], ask: Ask, shape: tuple[int, int], threshold: int) -> tuple[Words, list[str]]:
    """The sum, and the sites that are in it. A site whose reply is missing or malformed has dropped out."""

    def replies(phase: str, messages: dict[str, Message], is_sound: Callable[[str, Any], bool]) -> Iterator[Any]:
        waiting = set(messages)
        for site, reply in ask(phase, messages):
            if site in waiting and is_sound(site, reply):
                waiting.remove(site)
                yield site, reply
        require(len(messages) - len(waiting), f"after the phase {phase!r}")

    def require(count: int, when: str) -> None:
        if count < threshold:
            raise SumFailed(f"secure aggregation needs {threshold} sites, and has {count} {when}")

    require(len(sites), "at the start")
    fields = {"box", "mask", "seed"}
    keys = dict(replies(ADVERTISE, {site: {} for site in sites}, lambda _, reply: _holds(reply, fields, 32)))
    announcement = {"keys": keys, "threshold": threshold}
    roster = dict.fromkeys(keys, announcement)
    boxes = dict(replies(SHARE, roster, lambda site, reply: _holds(reply, keys.keys() - {site}, _BOX_BYTES)))
    inboxes = {site: {sender: boxes[sender][site] for sender in boxes if sender != site} for site in boxes}
    total, senders = np.zeros(shape, np.uint64), []
    for site, masked in replies(MASK, inboxes, lambda _, reply: getattr(reply, "shape", None) == shape):
        total = add(total, masked)
        senders.append(site)
    listing = {site: {"senders": senders} for site in senders}
    shares = dict(replies(UNMASK, listing, lambda _, reply: _holds(reply, set(boxes), SHARE_BYTES)))
    return _unmasked(total, keys, senders, dict(list(shares.items())[:threshold])), senders


def _unmasked(total: Words, keys: dict[str, Message], senders: list[str], shares: dict[str, Message]) -> Words:
    points = _points(keys)
    weights = interpolation_weights([points[holder] for holder in shares])
    for site in next(iter(shares.values())):
        secret = join_shares((int.from_bytes(_bytes(held[site])) for held in shares.values()), weights)
        if site in senders:
            is_right = _text(sha256(secret).digest()) == keys[site]["seed"]
            total = add(total, _expand(secret, total.shape), -1)
        else:  # add what it would have added, which cancels the others' masks with it
            key = X25519PrivateKey.from_private_bytes(secret)
            is_right = _public_text(key) == keys[site]["mask"]
            for sender in senders:
                total = add(total, _pair_mask(key, keys[sender]["mask"], total.shape), 1 if site < sender else -1)
        if not is_right:
            raise SumFailed(f"the shares of the secret of {site} do not fit together, so a site has sent a wrong one")
    return total


def _points(sites: Iterable[str]) -> dict[str, int]:
    return {site: point for point, site in enumerate(sorted(sites), start=1)}


def _agree(key: X25519PrivateKey, public: str) -> bytes:
    return key.exchange(X25519PublicKey.from_public_bytes(_bytes(public)))


def _derive(secret: bytes, *purpose: str) -> bytes:
    return HKDF(SHA256(), 32, None, json.dumps(["fedsim secure sum", *purpose]).encode()).derive(secret)


def _pair_mask(key: X25519PrivateKey, public: str, shape: tuple[int, ...]) -> Words:
    return _expand(_derive(_agree(key, public), "mask"), shape)


def _expand(key: bytes, shape: tuple[int, ...]) -> Words:
    stream = Cipher(algorithms.AES(key), modes.CTR(bytes(16))).encryptor().update(bytes(8 * math.prod(shape)))
    return np.frombuffer(stream, "<u8").reshape(shape)


def _public_text(key: X25519PrivateKey) -> str:
    return _text(key.public_key().public_bytes_raw())


def _text(content: bytes) -> str:
    return base64.b64encode(content).decode()


def _bytes(text: str) -> bytes:
    return base64.b64decode(text, validate=True)


def _holds(reply: object, names: set[str], size: int) -> bool:
    """Whether a reply has so many bytes under each of these names, and nothing else."""
    try:
        return (
            isinstance(reply, Mapping) and reply.keys() == names and all(len(_bytes(reply[n])) == size for n in names)
        )
    except (TypeError, ValueError):
        return False


PRIME = 2**256 + 297
"""The first prime above every 32-byte secret."""


def split_secret(secret: bytes, threshold: int, points: Iterable[int]) -> list[int]:
    """A share for each point above 0. Any `threshold` of them give the secret, and fewer say nothing of it."""
    coefficients = [*(secrets.randbelow(PRIME) for _ in range(threshold - 1)), int.from_bytes(secret)]
    shares = []
    for point in points:
        value = 0
        for coefficient in coefficients:
            value = (value * point + coefficient) % PRIME
        shares.append(value)
    return shares


def interpolation_weights(points: Sequence[int]) -> list[int]:
    """Compute Lagrange's weights for the value at 0. They serve every secret that was shared at these points."""
    weights = []
    for point in points:
        above = below = 1
        for other in points:
            if other != point:
                above, below = above * other % PRIME, below * (other - point) % PRIME
        weights.append(above * pow(below, -1, PRIME) % PRIME)
    return weights


def join_shares(shares: Iterable[int], weights: Sequence[int]) -> bytes:
    secret = sum(share * weight for share, weight in zip(shares, weights, strict=True)) % PRIME
    return secret.to_bytes(SHARE_BYTES)[1:]
