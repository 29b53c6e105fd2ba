"""AIR: incident response for agents that use tools."""

from fedsim.clients.language.air.agent import Agent
from fedsim.clients.language.air.evidence import Evidence
from fedsim.clients.language.air.guard import Guard, Halted, Notice
from fedsim.clients.language.air.judges import ChatJudge, NliJudge
from fedsim.clients.language.air.recovery import ModelResponder
from fedsim.clients.language.air.routines import Routines
from fedsim.clients.language.air.rules import Rule, format_rules, parse_rules, read_rules
from fedsim.clients.language.air.writing import ModelWriter

__all__ = [
    "Agent",
    "ChatJudge",
    "Evidence",
    "Guard",
    "Halted",
    "ModelResponder",
    "ModelWriter",
    "NliJudge",
    "Notice",
    "Routines",
    "Rule",
    "format_rules",
    "parse_rules",
    "read_rules",
]
