"""SARL (Gu et al. 2026): conflict resolution for any number of aircraft. `environment` has the Gymnasium form."""

from fedsim.clients.optimization.sarl.airspace import Airspace, Outcome
from fedsim.clients.optimization.sarl.flying import fly, scripted
from fedsim.clients.optimization.sarl.learner import Learner, Learning
from fedsim.clients.optimization.sarl.networks import Agent, RelationalGraph, SavedPolicy
from fedsim.clients.optimization.sarl.observation import Observation
from fedsim.clients.optimization.sarl.rules import EN_ROUTE
from fedsim.clients.optimization.sarl.shield import Shielded
from fedsim.clients.optimization.sarl.traffic import Flights, crossing, ring

__all__ = [
    "EN_ROUTE",
    "Agent",
    "Airspace",
    "Flights",
    "Learner",
    "Learning",
    "Observation",
    "Outcome",
    "RelationalGraph",
    "SavedPolicy",
    "Shielded",
    "crossing",
    "fly",
    "ring",
    "scripted",
]
