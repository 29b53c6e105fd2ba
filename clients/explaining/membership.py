"""How well a model's outputs tell its training rows from others. Each site tests its own, and sends three counts."""

import math

import numpy as np

from fedsim.clients.explaining.surrogate import softmax
from fedsim.clients.explaining.tables import Array

_LEAST_PAIRS = 8
_Z = 1.96


def signals(scores: Array, y: Array) -> Array:
    """Top probability, top-two margin, loss, entropy and logit norm; for a regression, the error and the output."""
    if scores.shape[1] == 1:
        return np.column_stack([np.abs(scores[:, 0] - y), np.abs(scores[:, 0])])
    shares = softmax(scores)
    logs, ranked = np.log(shares.clip(min=1e-300)), np.sort(shares, axis=1)
    loss, entropy = -logs[np.arange(len(y)), y], -(shares * logs).sum(axis=1)
    return np.column_stack(
        [ranked[:, -1], ranked[:, -1] - ranked[:, -2], loss, entropy, np.linalg.norm(scores, axis=1)]
    )


def matched(member_labels: Array, other_labels: Array) -> tuple[Array, Array]:
    """As many training and test rows as can be paired by label, so that the label mix reveals nothing."""
    pairs = [
        pair
        for label in np.unique(other_labels)
        for pair in zip(np.flatnonzero(member_labels == label), np.flatnonzero(other_labels == label), strict=False)
    ]
    members, others = np.array(pairs, np.int64).reshape(-1, 2).T
    return members, others


def guess_members(members: Array, others: Array) -> tuple[int, int, int]:
    """Calibrate Gaussian naive Bayes on every second pair of signals, and try it on the rest.

    Gives the members and the others that it calls members, and the number of pairs tried.
    """
    from sklearn.metrics import roc_curve
    from sklearn.naive_bayes import GaussianNB

    if len(members) < _LEAST_PAIRS:
        return 0, 0, 0
    known, is_member = np.concatenate([members[::2], others[::2]]), np.repeat([1, 0], len(members[::2]))
    if not known.var(axis=0).any():
        return 0, 0, len(members[1::2])
    bayes = GaussianNB().fit(known, is_member)

    def odds(rows: Array) -> Array:
        logs: Array = bayes.predict_joint_log_proba(rows)
        return np.diff(logs, axis=1)[:, 0]

    false, true, thresholds = roc_curve(is_member, odds(known))
    hits, alarms = (int((odds(rows[1::2]) >= thresholds[(true - false).argmax()]).sum()) for rows in (members, others))
    return hits, alarms, len(members[1::2])


def advantage(hits: int, alarms: int, pairs: int) -> tuple[float, float]:
    """TPR - FPR, and half the width of its 95% interval (Agresti and Caffo 2000)."""
    rates = [(count + 1) / (pairs + 2) for count in (hits, alarms)]
    return (hits - alarms) / pairs, _Z * math.sqrt(sum(rate * (1 - rate) for rate in rates) / (pairs + 2))
