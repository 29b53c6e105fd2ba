"""What a scenario needs to know of an agent."""

from collections.abc import Collection, Mapping

from fedsim.clients.language.air.evidence import Evidence, State, Tools, describe_changes, parse_calls
from fedsim.clients.language.air.routines import Routine


class Agent:
    """An agent with its tools and their world. A run makes a new one for each task, with the scenario's options."""

    rules = ""
    """Its rules, for a scenario that names no file of them."""
    irreversible: Collection[str] = ()
    """The tools whose effects no recovery can undo."""

    def tools(self) -> Tools:
        raise NotImplementedError("an agent needs `tools`, which returns its functions by name")

    def routines(self) -> Mapping[str, Routine]:
        """By the name of a recovery step, the function that carries it out."""
        return {}

    def perform(self, task: str, tools: Tools) -> None:
        """Do one task, with the guarded tools only. By default a task is a JSON list of calls to replay."""
        for call in parse_calls(task, "the task"):
            tools[call.tool](**call.arguments)

    def observe(self) -> State:
        """What the tools can affect, by name. Without it, the judge sees only calls and their results."""
        raise NotImplementedError

    def describe(self, before: State, after: State) -> str:
        return describe_changes(before, after)

    def judge(self, statement: str, evidence: Evidence) -> bool:
        """The judge `oracle`: whether a statement of the rules is true, decided by code."""
        raise NotImplementedError("the judge `oracle` needs the agent's `judge`; write it, or name another judge")
