"""The conformance suite: promises that every strategy keeps, checked on a tiny federation.

    from fedsim.testing import check_strategy

    def test_mine():
        check_strategy("./mine.py:Mine")

A check raises AssertionError with what went wrong and its usual cause.
"""

import tempfile
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import torch

from fedsim.common.errors import RunError, held_warnings, suggest
from fedsim.common.parts import Weights, tensors_sha256
from fedsim.core.flower.grid import run_apps
from fedsim.core.round import Round
from fedsim.data.sources import sharing_sources
from fedsim.engine.build import build_federation
from fedsim.engine.observer import Observer
from fedsim.engine.run import run_federation
from fedsim.runtimes.federation import Federation
from fedsim.scenario.document import read_document
from fedsim.store.folder import claim
from fedsim.store.result import Run

__all__ = ["CHECKS", "check_strategy", "run_apps"]

_SCENARIO = {
    "seed": 0,  # stated, so that privacy noise repeats too
    "rounds": 4,
    "clients_per_round": 5,
    "data": {"source": "wine"},
    "partition": {"name": "dirichlet", "clients": 7, "alpha": 1.0},
    "train": {"lr": 0.05, "batch_size": 8},
    "runtime": {"threads": 1, "workers": 1, "chunk": 2},
}
_HINTS = {"batched_equals_plain": "a run in float64 failed. Take your tensors' dtype from the weights"}


class _Subject:
    """One strategy under test."""

    def __init__(self, overrides: Mapping[str, Any], folder: Path) -> None:
        self._overrides = overrides
        self._folder = folder
        self._runs = 0
        self._reference: Run | None = None
        self.handed: list[tuple[Weights, str]] = []
        """The weights that the reference run gave to each round, with their digest at the time."""

    def build(self, **changes: Any) -> Federation:
        document = read_document(_SCENARIO, self._overrides)
        for key, value in changes.items():
            document.override(key, value)
        return build_federation(document)

    def execute(self, federation: Federation, resume: Run | None = None) -> Run:
        self._runs += 1
        with claim(resume.path if resume else self._folder / str(self._runs), resume is not None) as folder:
            run_federation(federation, folder, Observer())
            return Run(folder.path)

    def run(self, **changes: Any) -> Run:
        return self.execute(self.build(**changes))

    def reference(self) -> Run:
        """The run with no change, which several checks compare theirs with."""
        if self._reference is None:
            federation = self.build()
            start_round = federation.start.at

            def watched_round(number: int, weights: Weights) -> Round:
                self.handed.append((weights, tensors_sha256(weights)))
                return start_round(number, weights)

            federation.start.at = watched_round  # type: ignore[method-assign]
            self._reference = self.execute(federation)
        return self._reference


def _require(holds: bool, problem: str) -> None:
    if not holds:
        raise AssertionError(problem)


def _require_same(first: Run, second: Run, problem: str) -> None:
    _require((first.model_sha256, first.metrics) == (second.model_sha256, second.metrics), problem)


def _repeats(subject: _Subject) -> None:
    _require_same(
        subject.reference(),
        subject.run(),
        "two runs differ. Draw from round.rng or data.rng, and keep no global state.",
    )


def _resumes(subject: _Subject) -> None:
    unbroken = subject.reference()
    resumed = subject.execute(subject.build(), resume=subject.run(rounds=max(unbroken.rounds // 2, 1)))
    _require_same(
        unbroken,
        resumed,
        "a resumed run differs. Keep the server's state in attributes that can be stored, and a client's in `state`.",
    )


def _any_workers(subject: _Subject) -> None:
    _require_same(
        subject.reference(),
        subject.run(runtime={"workers": 2}),
        "two workers give another result than one. A client must not keep anything on `self` between calls.",
    )


def _flower_equals_local(subject: _Subject) -> None:
    _require_same(
        subject.run(runtime={"name": "local", "vectorize": False}),
        subject.run(runtime={"name": "flower", "vectorize": False}),
        "the flower runtime gives another result than local. The two halves must share nothing but their messages.",
    )


def _batched_equals_plain(subject: _Subject) -> None:
    def run(vectorize: bool) -> Run:
        federation = subject.build(runtime={"name": "local", "precision": "float64", "vectorize": vectorize})
        if network := federation.client.model.pretrained:
            network.drops_out = False  # a shared pass draws for all its clients at once
        return subject.execute(federation)

    batched, plain = run(True), run(False)
    problem = (
        "batched training differs from sequential training. `loss` and `penalty` must be pure, with no random draws."
    )
    torch.testing.assert_close(batched.weights, plain.weights, rtol=0, atol=1e-10, msg=problem)
    torch.testing.assert_close(_defined(batched), _defined(plain), rtol=0, atol=1e-8, msg=problem)


def _defined(run: Run) -> dict[str, float]:
    return {name: value for name, value in run.metrics.items() if value is not None}


def _evaluation_changes_nothing(subject: _Subject) -> None:
    _require_same(
        subject.reference()
        if subject.reference().settings["evaluate"]["every"] == 1
        else subject.run(evaluate={"every": 1}),
        subject.run(evaluate={"every": 0}),
        "evaluating more often changes the result. `instruct_evaluation`, by default `instruct`, must change nothing.",
    )


def _keeps_inputs_and_types(subject: _Subject) -> None:
    run, handed = subject.reference(), subject.handed
    types = {name: tensor.dtype for name, tensor in handed[0][0].items()}
    _require(
        all(tensors_sha256(weights) == digest for weights, digest in handed),
        "round.weights was written into. Return the change from `aggregate` instead.",
    )
    _require({name: tensor.dtype for name, tensor in run.weights.items()} == types, "the weights changed their types.")


def _survives_a_bad_client(subject: _Subject) -> None:
    federation = subject.build(clients_per_round="all")
    if federation.spec.pools_rows:
        return  # there is no client to leave out
    partition = federation.partition
    x = partition.dataset.train.x
    x[partition.train.of(0)] = torch.nan if x.is_floating_point() else torch.iinfo(x.dtype).max  # no token
    with held_warnings():  # they would blame the method for this check's own NaN
        run = subject.execute(federation)
    _require(all(tensor.isfinite().all() for tensor in run.weights.values()), "one client's NaN reached the model.")


_CHECKS: dict[str, Callable[[_Subject], None]] = {
    check.__name__.lstrip("_"): check
    for check in (
        _repeats,
        _resumes,
        _any_workers,
        _flower_equals_local,
        _batched_equals_plain,
        _evaluation_changes_nothing,
        _keeps_inputs_and_types,
        _survives_a_bad_client,
    )
}
CHECKS = tuple(_CHECKS)
"""The names of the checks, for `pytest.mark.parametrize`."""


def check_strategy(strategy: Any, check: str | None = None, *, overrides: Mapping[str, Any] | None = None) -> None:
    """Run the conformance suite on a strategy, with a tiny federation.

    Args:
        strategy: A strategy's class, or anything that a scenario's `strategy` key takes.
        check: One of `CHECKS`. By default all of them run.
        overrides: Changes to the tiny scenario by dotted key, for a method that needs other data or another model.

    Raises:
        AssertionError: A check failed. The message gives its usual cause.

    Examples:
        >>> from fedsim.testing import check_strategy
        >>> check_strategy({"name": "fedprox", "mu": 0.1}, "resumes")
    """
    if check is not None and check not in _CHECKS:
        raise ValueError(f"there is no check {check!r}. {suggest(check, CHECKS)}")
    with tempfile.TemporaryDirectory() as folder, sharing_sources():
        subject = _Subject({**(overrides or {}), "strategy": strategy}, Path(folder))
        for name in CHECKS if check is None else [check]:
            try:
                _CHECKS[name](subject)
            except AssertionError as error:
                raise AssertionError(f"{name}: {error}") from None
            except RunError as error:
                vars(error).pop("__notes__", None)  # they tell how to resume from a folder that is about to go
                raise AssertionError(f"{name}: {_HINTS.get(name, 'a run failed')}: {error}") from error
