"""Unsafe routes in a mixture of experts: an audit of one's own model, and two defences."""

from fedsim.clients.language.moe.auditing import Auditor
from fedsim.clients.language.moe.routing import Mixture, throughout
from fedsim.clients.language.moe.search import f_sour, rosais, shared_route

__all__ = ["Auditor", "Mixture", "f_sour", "rosais", "shared_route", "throughout"]
