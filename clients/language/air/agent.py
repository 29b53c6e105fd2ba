"""The base class of an agent in a scenario."""

from collections.abc import Collection, Mapping

from fedsim.clients.language.air.evidence import Evidence, State, Tools, describe_changes, parse_calls
from fedsim.clients.language.air.routines import Routine


class Agent:
    """An agent with its tools and the state that they change.

    Subclass it, define `tools`, and name the class in `client.agent`. The constructor's arguments become options. A run
    creates a new instance for each task.
    """

    rules = ""
    """The agent's rules, used when the scenario names no file of rules."""
    irreversible: Collection[str] = ()
    """The tools whose effects no recovery can undo."""

    def tools(self) -> Tools:
        """The agent's tools, as functions by name. A subclass must define this."""
        raise NotImplementedError("an agent needs `tools`, which returns its functions by name")

    def routines(self) -> Mapping[str, Routine]:
        """The function that carries out each recovery step, by the step's name. Each takes `(tools, evidence)`."""
        return {}

    def perform(self, task: str, tools: Tools) -> None:
        """Do one task, using only the given tools.

        Args:
            task: The row's `task` cell. By default it is a JSON list of `{tool, arguments}` to replay.
            tools: The guarded tools, by name.
        """
        for call in parse_calls(task, "the task"):
            tools[call.tool](**call.arguments)

    def observe(self) -> State:
        """The state that the tools can change, as a mapping. Without it, the judge sees only calls and results."""
        raise NotImplementedError

    def describe(self, before: State, after: State) -> str:
        """Describe in words how the observed state changed, for the judge and the responder."""
        return describe_changes(before, after)

    def judge(self, statement: str, evidence: Evidence) -> bool:
        """Decide in code whether a statement of a rule is true after a call. The judge `oracle` calls this."""
        raise NotImplementedError("the judge `oracle` needs the agent's `judge`; write it, or name another judge")
