"""What `fedsim check` tries of a single run."""

from fedsim.common.registry import DEPLOYMENT
from fedsim.engine.build import build_federation
from fedsim.engine.trial import try_training
from fedsim.runtimes.federation import Federation
from fedsim.scenario.document import Document


def check_federation(document: Document) -> Federation:
    federation = build_federation(document)
    if federation.settings.runtime.name == DEPLOYMENT:
        from fedsim.deployment.rehearsal import pack_for_rehearsal  # its server is slow to import

        pack_for_rehearsal(document, federation)
    with document.locating():
        try_training(federation)
    return federation
