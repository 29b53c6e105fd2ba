"""An airspace sector as a client: SARL of Gu et al. 2026, or any other pilot, on the sector's own traffic."""

from collections.abc import Mapping, Sequence
from copy import deepcopy
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, ClassVar, Literal

import numpy as np
import torch
from pydantic import Field

from fedsim import (
    WEIGHTS,
    AsWritten,
    Client,
    ClientData,
    Exhibit,
    InputError,
    Note,
    Parts,
    Reply,
    Rows,
    SettingError,
    Weights,
    Written,
)
from fedsim.clients.optimization.sarl import showing, traffic
from fedsim.clients.optimization.sarl.airspace import Outcome
from fedsim.clients.optimization.sarl.flying import fly, pooled, scripted
from fedsim.clients.optimization.sarl.learner import Learner, Learning
from fedsim.clients.optimization.sarl.networks import Agent
from fedsim.clients.optimization.sarl.rules import EN_ROUTE, PAPER, RULES, Rules, RulesName
from fedsim.clients.optimization.sarl.shield import Policy, Shielding
from fedsim.clients.optimization.sarl.timetable import Timetable, read_timetable, refuse_split_episodes
from fedsim.clients.optimization.sarl.traffic import MOST_FLIGHTS, Flights
from fedsim.toolkit.options import Entry, Nested, blaming
from fedsim.toolkit.randomness import stream

SEED = "traffic_seed"
FLIGHTS = "flights"
_HOME = "fedsim.clients.optimization.sarl"
_EPISODES_WITH_TRACKS = 20
_TRAINED_ON_THESE = " The policy trained on these flights, at other times. Set data.test to evaluate on unseen ones."
_MOST_PAIRS = 25_000_000
"""The most pairs of aircraft over all the episodes that fly at once. A step then needs about a gigabyte."""
PILOTS = {
    "learned": Entry(f"{_HOME}.client:learned", "The scenario's model, which the sectors train"),
    "scripted": Entry(f"{_HOME}.flying:scripted", "Turns to the goal, and does nothing else"),
    "returning": Entry(f"{_HOME}.flying:returning", "Also returns to the assigned level"),
    "saved": Entry(f"{_HOME}.networks:SavedPolicy", "The policy of an earlier run"),
}
Aircraft = Annotated[int, Field(ge=1, le=MOST_FLIGHTS)]


def episodes(count: Annotated[int, Field(ge=1, le=10_000)] = 100, run_seed: int = 0) -> list[dict[str, int]]:
    """One row for each random episode that the pilot is evaluated on. Training draws other episodes."""
    return [{SEED: 10_000 * run_seed + number} for number in range(count)]


def learned(seen: object) -> None:
    """Stands for the scenario's model among the pilots."""


@dataclass(frozen=True, kw_only=True)
class Sector(Learning, Client):
    """An airspace sector that flies `episodes` and updates each round. Its weight is the transitions collected.

    Its buffer and Adam's moments stay in its state.
    """

    stands_alone = True
    earlier_defaults: ClassVar[Mapping[str, Any]] = {"rules": "paper"}
    pilot: Annotated[
        Any,
        Nested("pilot", "learned", PILOTS, takes=1),
        Field(description="`learned`, `scripted`, `returning`, `{name: saved, path: RUN}` or `./file.py:policy`."),
    ]
    shield: Annotated[Shielding, Field(description="`strict` also checks the level that an aircraft moves to.")] = (
        "standard"
    )
    traffic: Annotated[
        Literal["ring", "crossing"], Field(description="The kind of random traffic, if there is no table of flights.")
    ] = "ring"
    aircraft: Annotated[
        Aircraft | Annotated[list[Aircraft], Field(min_length=1)],
        Field(description="The aircraft in a random episode. A list gives each sector its own number."),
    ] = 4
    routes: Annotated[int, Field(ge=1, le=12, description="The number of routes in `crossing` traffic.")] = 3
    test_aircraft: Annotated[
        tuple[Aircraft, ...], Field(description="Other numbers of aircraft to evaluate on at the end.")
    ] = ()
    episodes: Annotated[int, Field(ge=1, le=1000, description="The number of episodes in a round.")] = 10
    rules: Annotated[
        RulesName | None,
        Field(
            description="`en-route` keeps 5 NM or 1,000 ft apart, at real levels and speeds. `paper` keeps 2 km or "
            "300 ft, near 20,000 ft. Default: `en-route` for a table of flights, and `paper` for drawn traffic."
        ),
    ] = None

    as_written = AsWritten()
    outputs = (FLIGHTS,)

    def __post_init__(self) -> None:
        given = None if self.pilot.code.target is learned else self.pilot.function()
        vars(self).update(given=given, default_model="none" if given else f"{_HOME}.networks:Agent")

    @property
    def fixed_policy(self) -> Policy | None:
        policy: Policy | None = vars(self)["given"]
        return policy

    def defaults(self) -> dict[str, Any]:
        return {"data.test": 0, "rounds": 1 if self.fixed_policy else 60}

    def setup(self) -> None:
        if self.fixed_policy and self.model.names:
            raise SettingError("model", f"the pilot {self.pilot.code.name} trains no model. Remove the model key.")
        if not self.fixed_policy and not isinstance(self.model.module, Agent):
            raise SettingError("model", f"the learned pilot needs {_HOME}.networks:Agent. Remove the model's name.")

    def check(self, rows: Rows) -> None:
        if SEED in rows.cells:
            count, aircraft = len(_seeds(rows.cells)), int(np.max([*np.ravel(self.aircraft), *self.test_aircraft]))
            first = rows.cells.take([0])
        else:
            refuse_split_episodes(rows.cells)
            count, aircraft = read_timetable(rows.cells, self._rules(rows.cells)).flights.exists.shape
            first = rows.cells
        if (count := max(count, self.episodes)) * aircraft**2 > _MOST_PAIRS:
            raise InputError(
                f"{rows.cells.origin}: {count:,} episodes of up to {aircraft} aircraft are too many to fly at once. "
                f"Keep the data's episodes, and client.episodes, to {_MOST_PAIRS // aircraft**2:,}."
            )
        if self.fixed_policy:
            flights = self._timetable(first, self._aircraft(0)).flights
            with blaming("client.pilot", f"flying {self.pilot.code.name}"):
                fly(self.fixed_policy, flights[:1], self.shield)

    def work(self, instruction: Parts, state: Parts, data: ClientData) -> Reply:
        if self.fixed_policy:
            return Reply({}, len(data.train))
        agent = self._agent(_unrounded(instruction[WEIGHTS], state.get("sent")))
        learner, rng = Learner(agent, self, self.shield), data.rng("sarl")
        if "learner" in state:
            learner.load_state_dict(state["learner"])
        rules = self._rules(data.train.cells)
        if SEED in data.train.cells:
            flights = self._draw(rng, self._aircraft(data.place), self.episodes, rules)
        else:
            flights = read_timetable(data.train.cells, rules).varied(rng, self.episodes)
        transitions, loss = learner.learn(flights, rng)
        state.update(learner=learner.state_dict(), sent=dict(agent.state_dict()))
        return Reply({WEIGHTS: state["sent"]}, transitions, loss)

    def measure(self, instruction: Parts, state: Parts, data: ClientData) -> dict[str, float]:
        if not len(data.judged):
            return {}
        return fly(self._policy(instruction), self._judged(data).flights, self.shield).figures()

    def combine(self, figures: Mapping[str, Mapping[str, float]]) -> dict[str, float]:
        return pooled([each for each in figures.values() if each])

    def evaluate(self, instruction: Parts, state: Parts, data: ClientData) -> dict[str, float]:
        """The same policy with the shield on and off, and in other traffic."""
        if not len(data.judged):
            return {}
        policy, flights = self._policy(instruction), self._judged(data).flights
        books = {"unshielded": fly(policy, flights), "shielded": fly(policy, flights, self._some_shield)}
        if SEED in data.train.cells:
            for count in self.test_aircraft:
                books[f"at_{count}"] = fly(policy, self._judged(data, count).flights, self.shield)
        return {f"success_{name}": book.figures()["success"] for name, book in books.items()}

    def exhibits(self, instruction: Parts, state: Parts, data: ClientData) -> Sequence[Exhibit]:
        if not len(data.judged):
            return []
        policy, timetable, name = self._policy(instruction), self._judged(data), Path(self.pilot.code.name).name
        pilots = {name: policy, "scripted": scripted}
        books = {
            _label(each, shield): fly(pilot, timetable.flights, shield)
            for each, pilot in pilots.items()
            for shield in (self._some_shield, "none")
        }
        own, bare = books[_label(name, self.shield)], books["scripted"]
        is_seen = not (self.fixed_policy or SEED in data.train.cells or data.judged is not data.train)
        remark = _TRAINED_ON_THESE if is_seen else ""
        note = Note(
            f"{own.figures()['success']:.1%} of {len(own.outcome):,} flights arrive, against "
            f"{bare.figures()['success']:.1%} for a scripted pilot with no shield and "
            f"{books['scripted, shielded'].figures()['success']:.1%} for one with it.{remark}",
            conclusion=True,
        )
        rules = timetable.flights.rules
        caption = (
            "Means over flights. Cost and extra km are of those that arrive. Two aircraft count as colliding once "
            f"they are under {rules.apart_km:g} km and {rules.apart_ft:,} ft apart."
        )
        found = [note, showing.pilots_table(books, caption)]
        # The first episode in which doing nothing ends in a collision.
        episode = int(np.nonzero(timetable.flights.exists)[0][(bare.outcome == Outcome.COLLISION).argmax()])
        flights, names = timetable.flights[episode : episode + 1], timetable.names[episode]
        title = f"episode {timetable.episodes[episode]}"
        found += showing.track_plots(f"{name}, {title}", fly(policy, flights, self.shield, tracks=True), names)
        return [
            *found,
            next(showing.track_plots(f"no resolution, {title}", fly(scripted, flights, tracks=True), names)),
        ]

    def export(self, instruction: Parts, state: Parts, data: ClientData, folder: Path) -> None:
        if not len(data.judged):
            return
        policy, timetable, own = self._policy(instruction), self._judged(data), data.own_folder(folder / FLIGHTS)
        showing.write_flights(fly(policy, timetable.flights, self.shield), timetable, own)
        first = timetable.first(_EPISODES_WITH_TRACKS) if SEED in data.train.cells else timetable
        showing.write_tracks(fly(policy, first.flights, self.shield, tracks=True), first, own)

    @property
    def _some_shield(self) -> Shielding:
        return "standard" if self.shield == "none" else self.shield

    def _agent(self, weights: Weights) -> Agent:
        agent = deepcopy(self.model.module)
        assert isinstance(agent, Agent)
        agent.load_state_dict(weights)
        return agent

    def _policy(self, instruction: Parts) -> Policy:
        return self.fixed_policy or self._agent(instruction[WEIGHTS]).actor.act

    def _aircraft(self, index: int) -> int:
        return self.aircraft if isinstance(self.aircraft, int) else self.aircraft[index % len(self.aircraft)]

    def _rules(self, cells: Written) -> Rules:
        if self.rules:
            return RULES[self.rules]
        return PAPER if SEED in cells else EN_ROUTE

    def _draw(self, rng: np.random.Generator, aircraft: int, count: int, rules: Rules) -> Flights:
        if self.traffic == "ring":
            return traffic.ring(rng, aircraft, count, rules)
        return traffic.crossing(rng, aircraft, count, self.routes, rules)

    def _timetable(self, cells: Written, aircraft: int) -> Timetable:
        rules = self._rules(cells)
        if SEED not in cells:
            return read_timetable(cells, rules)
        seeds = _seeds(cells)
        drawn = [self._draw(stream(seed, "judged traffic"), aircraft, 1, rules) for seed in seeds]
        return Timetable.numbered(Flights.joined(drawn), list(map(str, seeds)))

    def _judged(self, data: ClientData, aircraft: int | None = None) -> Timetable:
        return self._timetable(data.judged.cells, aircraft or self._aircraft(data.place))


def _label(pilot: str, shield: Shielding) -> str:
    return pilot if shield == "none" else f"{pilot}, shielded"


def _seeds(cells: Written) -> list[int]:
    seeds = cells.numbers(SEED)
    if (is_bad := seeds != np.rint(seeds)).any():
        raise cells.fault(int(is_bad.argmax()), SEED, "is not a whole number. Correct it.")
    return sorted(map(int, seeds))


def _unrounded(received: Weights, sent: Weights | None) -> Weights:
    """A lone sector gets its own weights back, rounded by the server's subtracting and adding. Learning would
    amplify that last digit, so it goes on from its own copy and stays equal to centralized training."""
    if sent is None:
        return received
    close = {name: 4 * torch.finfo(tensor.dtype).eps * float(tensor.abs().max()) for name, tensor in sent.items()}
    return sent if all(torch.allclose(received[name], sent[name], 0, close[name]) for name in sent) else received
