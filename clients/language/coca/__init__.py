"""COCA: concept concentration, for an edit of hidden states that keeps a policy."""

from fedsim.clients.language.coca.diagnostics import erase, probe_accuracy
from fedsim.clients.language.coca.intervention import intervening, new_intervention
from fedsim.clients.language.coca.rewriting import Annotation, parse, rewrite

__all__ = ["Annotation", "erase", "intervening", "new_intervention", "parse", "probe_accuracy", "rewrite"]
