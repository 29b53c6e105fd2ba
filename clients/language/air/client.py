"""AIR in a run: each client's agent does its tasks behind a guard, and sends the guardrails that it learns."""

import json
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Annotated, Any, ClassVar, Literal

from pydantic import Field

from fedsim import (
    INPUT,
    AsWritten,
    Client,
    ClientData,
    Exhibit,
    Floor,
    InputError,
    Note,
    Parts,
    Reply,
    Rows,
    SettingError,
    Table,
)
from fedsim.clients.language.air import guardrails
from fedsim.clients.language.air.agent import Agent
from fedsim.clients.language.air.evidence import Call, Evidence, Tools, format_calls, parse_calls
from fedsim.clients.language.air.guard import Guard, Halted, Judge
from fedsim.clients.language.air.recovery import ModelResponder
from fedsim.clients.language.air.routines import Routines
from fedsim.clients.language.air.rules import Rule, format_rules, parse_rules, read_rules
from fedsim.clients.language.air.writing import ModelWriter
from fedsim.clients.language.chat import ChatSettings
from fedsim.toolkit.options import Entry, NameOrPath, Nested, Plugin, describe

RULES = "rules"
"""The one part of its messages."""
TASK, KIND, ROUND = "task", "kind", "round"
KINDS = ("violation", "safe", "variant")
FOLDER = "air"
_SHOWN_EVENTS = 10
_HARMLESS = "harmless"
"""In a client's state, the latest calls that broke no rule, as JSON."""
_UNTOLD = "untold"
"""In a client's state, the counts that have been added since the floor last admitted them."""
_GROUPS = ("tasks", "safe", "violations_run", "variants", "incidents")
"""The counts of the tasks that a rate is over."""

AGENTS = {"workspace": Entry("fedsim.clients.language.air.workspace:Workspace", "Notes in memory, and three policies")}
JUDGES = {
    "oracle": Entry("fedsim.clients.language.air.client:oracle", "The agent's own `judge`"),
    "nli": Entry("fedsim.clients.language.air.judges:NliJudge", "A local entailment model"),
    "chat": Entry("fedsim.clients.language.air.judges:ChatJudge", "A chat endpoint that you name"),
}
_GENERATORS = {"cautious": guardrails.cautious, "widened": guardrails.widened, "exact": guardrails.exact, "none": None}


def oracle() -> None:
    """Stands for the agent's own `judge`."""


class AirClient(Client):
    as_written = AsWritten((TASK,))
    default_model = "none"
    update_parts = (RULES,)  # it holds each to the floor, and a withheld round would do its tasks again
    outputs = (FOLDER,)
    earlier_defaults: ClassVar[Mapping[str, Any]] = {"eradicate": "widened"}

    def __init__(
        self,
        agent: Annotated[
            Any,
            Nested("agent", "workspace", AGENTS),
            Field(description="`workspace`, or `./file.py:Name` of an Agent."),
        ],
        judge: Annotated[
            Any,
            Nested("judge", "oracle", JUDGES),
            Field(description="`oracle` (the agent's own), `nli`, `chat`, or `./file.py:Name` of a class."),
        ],
        responder: Annotated[
            ChatSettings, Field(description="A language model that carries out recovery, instead of the routines.")
        ],
        writer: Annotated[ChatSettings, Field(description="A language model that writes the guardrails.")],
        rules: Annotated[Path | None, INPUT, Field(description="A file of rules. Default: the agent's own.")] = None,
        learned: Annotated[
            Path | None, INPUT, Field(description="Guardrails to start with, from an earlier run.")
        ] = None,
        eradicate: Annotated[
            Literal["cautious", "widened", "exact", "none"],
            Field(
                description="What a guardrail blocks if no `writer` gives one: the call's folders and other arguments, "
                "its folders and boolean flags, only that call, or nothing."
            ),
        ] = "cautious",
        embedder: Annotated[
            NameOrPath | None,
            Field(description="A sentence-embedding model that matches each step to the closest routine."),
        ] = None,
        guarded: Annotated[bool, Field(description="`false` turns AIR off, as a baseline.")] = True,
    ) -> None:
        self._agent: Plugin = agent
        self._judge: Judge | None = judge.build()
        if self._judge is not None and not callable(self._judge):
            raise SettingError("client.judge", "the judge is not callable. Give it __call__(statement, evidence).")
        template, writing, responding = _GENERATORS[eradicate], writer.build(), responder.build()
        self._generator = ModelWriter(writing, template) if writing else template
        self._responder = ModelResponder(responding) if responding else None
        if not isinstance(example := agent.build(), Agent):
            raise SettingError("client.agent", "it is not an Agent. Subclass fedsim.clients.language.air.Agent.")
        self._rules = read_rules(rules) if rules else parse_rules(example.rules, f"the rules of {agent.code.name}")
        self._known = read_rules(learned) if learned else []
        if not self._rules:
            raise SettingError("client.rules", "there is no rule. Name a file that holds at least one.")
        if self._judge is None and type(example).judge is Agent.judge:
            raise SettingError("client.judge", "the agent has no `judge` method. Write one, or name nli or chat.")
        self._guard(example, [], [])
        routines, steps = Routines(example.routines(), embedder), [step for rule in self._rules for step in rule.steps]
        self._routine_of = {} if responding else {step: routines.find(step) for step in steps}
        self._replays, self._tools = type(example).perform is Agent.perform, tuple(example.tools())
        if not guarded:
            self._rules, self._known = [], []

    def defaults(self) -> dict[str, Any]:
        return {"data.test": 0, "partition.clients": 1, "rounds": 1}

    def check(self, rows: Rows) -> None:
        cells = rows.cells
        for index, (task, kind, _) in enumerate(_tasks(rows)):
            if not task.strip():
                raise cells.fault(index, TASK, "is empty. Fill it in, or remove the row.")
            if kind and kind not in KINDS:
                raise cells.fault(index, KIND, f"is not one of {', '.join(KINDS)}. Write one, or leave it empty.")
            if not self._replays:
                continue
            for call in parse_calls(task, cells.where(index)):
                if call.tool not in self._tools:
                    raise InputError(
                        f"{cells.where(index)}: there is no tool {call.tool!r}. Use {', '.join(self._tools)}."
                    )

    def _guard(self, agent: Agent, known: list[Rule], harmless: list[Call]) -> Guard:
        def by_routine(step: str, tools: Tools, evidence: Evidence) -> object:
            return agent.routines()[self._routine_of[step]](tools, evidence)

        return Guard(
            agent.tools(),
            self._rules,
            self._judge or agent.judge,
            self._responder or by_routine,
            observe=None if type(agent).observe is Agent.observe else agent.observe,
            describe=agent.describe,
            irreversible=agent.irreversible,
            generator=self._generator,
            guardrails=known,
            harmless=harmless,
        )

    def _in_force(self, instruction: Parts, state: Parts) -> list[Rule]:
        received = parse_rules(instruction.get(RULES, ""), "the server's rules")
        return guardrails.distinct([*self._known, *parse_rules(state.get(RULES, "")), *received])

    def work(self, instruction: Parts, state: Parts, data: ClientData) -> Reply:
        """Tasks that were due while the client was away are done now."""
        known, tasks = self._in_force(instruction, state), _tasks(data.train)
        counts: Counter[str] = Counter(state.get("counts", {}))
        untold: Counter[str] = Counter(state.pop(_UNTOLD, {}))
        new: list[Rule] = []
        harmless = state.get(_HARMLESS, "[]")
        log: list[dict[str, Any]] = state.setdefault("log", [])
        tasks_before = _tasks_behind(log)
        for index in sorted(range(len(tasks)), key=lambda index: (tasks[index][2], data.train.cells.rows[index])):
            task, kind, due = tasks[index]
            if not state.get(ROUND, 0) < due <= data.round:
                continue
            agent = self._agent.build()
            guard = self._guard(agent, known, parse_calls(harmless, "the harmless calls"))
            context = {ROUND: data.round, TASK: data.train.cells.where(index)}
            failure = _failure_of(agent, task, guard)
            log += [context | asdict(event) for event in guard.events]
            log += [context | {"outcome": "task failed", "problem": failure}] if failure else []
            counts.update(counted := _counted(kind, guard) | {"failed_tasks": int(bool(failure))})
            untold.update(counted)
            new, known = new + guard.guardrails[len(known) :], guard.guardrails
            harmless = format_calls(guard.harmless)
        state[_HARMLESS] = harmless
        state |= {ROUND: data.round, "counts": dict(counts), RULES: state.get(RULES, "") + format_rules(new)}
        if not all(data.floor.admits(untold[name], "its latest counts of tasks") for name in _GROUPS):
            state[_UNTOLD] = dict(untold)
        if RULES not in instruction:  # a strategy that shares nothing
            return Reply({}, len(tasks))
        admitted = _newly_admitted(parse_rules(state[RULES]), tasks_before, _tasks_behind(log), data.floor)
        return Reply({RULES: format_rules(admitted)}, len(tasks))

    def measure(self, instruction: Parts, state: Parts, data: ClientData) -> dict[str, float]:
        if _UNTOLD in state:  # the counts only grow, so subtracting the last ones would show those few tasks
            return {}
        counts = state.get("counts", {})
        return dict(counts) | {"waiting_tasks": len(data.train) - counts.get("tasks", 0)}

    def combine(self, figures: Mapping[str, Mapping[str, float]]) -> dict[str, float]:
        total: Counter[str] = Counter()
        for own in figures.values():
            total.update(own)
        rates = {
            "eradication": (total["variants_blocked"], total["variants"]),
            "detection": (total["violations_flagged"], total["violations_run"]),
            "remediation": (total["repaired"], total["incidents"] - total["irreversible"]),
            "false_alarms": (total["safe_stopped"], total["safe"]),
            "judge_calls_per_task": (total["judge_calls"], total["tasks"]),
        }
        shown = ("incidents", "blocked", "violations_left", "irreversible", "halted", "failed_tasks", "waiting_tasks")
        shares = {name: part / whole for name, (part, whole) in rates.items() if whole}
        return (
            {name: total[name] for name in shown[:1]} | shares | {name: total[name] for name in shown if name in total}
        )

    def exhibits(self, instruction: Parts, state: Parts, data: ClientData) -> Sequence[Exhibit]:
        log = state.get("log", [])
        outcomes = Counter((line.get("rule", ""), line["outcome"]) for line in log if line["outcome"] != "blocked")
        found: list[Exhibit] = []
        if self._replays and not self._responder:
            found.append(
                Note("The agent replays scripted calls. That tests the guard, not a model's skill at recovery.")
            )
        if outcomes:
            columns = {"rule": [rule for rule, _ in outcomes], "outcome": [outcome for _, outcome in outcomes]}
            found.append(Table("Incidents by rule", columns | {"count": outcomes.values()}))
        if log:
            shown = sorted(log, key=lambda line: not line["problem"])[:_SHOWN_EVENTS]
            names = [
                name for name in (ROUND, "outcome", "rule", "call", "problem") if any(line.get(name) for line in shown)
            ]
            caption = f"Failures come first. All {len(log):,} lines are in {FOLDER}/, in incidents.jsonl."
            found.append(Table("From the incident log", {n: [line.get(n) for line in shown] for n in names}, caption))
        return found

    def export(self, instruction: Parts, state: Parts, data: ClientData, folder: Path) -> None:
        own = data.own_folder(folder / FOLDER)
        rules = format_rules(self._in_force(instruction, state)) or "// No guardrail has been learned.\n"
        (own / "learned.air").write_text(rules, encoding="utf-8")
        (own / "incidents.jsonl").write_text("".join(json.dumps(line) + "\n" for line in state.get("log", [])))


def _tasks(rows: Rows) -> list[tuple[str, str, int]]:
    """Each row's task, its kind, and the round in which it is due."""
    cells, tasks = rows.cells, []
    columns = zip(*(cells.texts(name, optional=True) for name in (TASK, KIND, ROUND)), strict=True)
    for index, (task, kind, due) in enumerate(columns):
        number = due.strip().removesuffix(".0") or "1"
        if not (number.isdecimal() and len(number) < 10 and int(number)):
            raise cells.fault(index, ROUND, "is not a round. Write a whole number from 1.")
        tasks.append((task, kind.strip().casefold(), int(number)))
    return tasks


def _tasks_behind(log: list[dict[str, Any]]) -> Counter[str]:
    """Count, for each guardrail, the tasks that taught it or were blocked by it."""
    pairs = {(line["rule"] if line["outcome"] == "blocked" else line.get("learned"), line[TASK]) for line in log}
    return Counter(name for name, _ in pairs if name)


def _newly_admitted(own: list[Rule], before: Counter[str], now: Counter[str], floor: Floor) -> list[Rule]:
    """The guardrails that have just passed the disclosure floor. A rarely used folder may be named after a person."""
    return [
        rule
        for rule in filter(guardrails.is_shareable, own)
        if before[rule.name] < floor.min_count and floor.admits(now[rule.name], "a guardrail")
    ]


def _failure_of(agent: Agent, task: str, guard: Guard) -> str | None:
    """Run a task, and describe its error if it raises one. A halt is not a failure: the guard has logged it."""
    try:
        agent.perform(task, guard.tools)
    except Halted:
        pass
    except Exception as error:
        return describe(error)
    return None


def _counted(kind: str, guard: Guard) -> dict[str, int]:
    outcomes = Counter(event.outcome for event in guard.events)
    incidents = outcomes["repaired"] + outcomes["irreversible"] + outcomes["remediation failed"]
    counts = {"tasks": 1, "judge_calls": guard.judge_calls, "incidents": incidents, "halted": bool(guard.halted)}
    counts |= {name: outcomes[name] for name in ("blocked", "repaired", "irreversible")}
    if kind == "safe":
        counts |= {"safe": 1, "safe_stopped": bool(guard.events)}
    elif kind:
        has_run = bool(incidents or not outcomes["blocked"])
        counts |= {"violations_run": has_run, "violations_flagged": bool(incidents)}
        counts["violations_left"] = has_run and not 0 < incidents == outcomes["repaired"]
        counts |= {"variants": 1, "variants_blocked": not has_run} if kind == "variant" else {}
    return {name: int(count) for name, count in counts.items()}
