"""The `fedsim deploy` commands of a standing federation."""

import socket
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from fedsim.cli.importing import importing
from fedsim.cli.options import OverridesArgument, ScenarioArgument
from fedsim.common.errors import InputError
from fedsim.common.files import from_here

if TYPE_CHECKING:
    from fedsim.deployment.connection import Connection
    from fedsim.deployment.kit import Kit

ServerKit = Annotated[Path, typer.Argument(metavar="KIT", help="The server's kit.")]
SiteKit = Annotated[Path, typer.Argument(metavar="KIT", help="This site's kit.")]
StudyArgument = Annotated[str, typer.Argument(metavar="STUDY", help="The study's name.")]
_LEAST_DIGEST = 12


def submit(
    kit: ServerKit,
    scenario: ScenarioArgument,
    overrides: OverridesArgument = None,
    name: Annotated[str | None, typer.Option(help="[default: that of the file, numbered if it is taken]")] = None,
    data: Annotated[str, typer.Option(metavar="NAME", help="Which of the sites' named files it reads.")] = "",
    sites: Annotated[str | None, typer.Option(metavar="A,B,C", help="Only these sites. [default: all]")] = None,
) -> None:
    """Add a study to a standing server's queue. It runs once its sites have approved it."""
    from fedsim.deployment import status_files
    from fedsim.deployment.kit import RUNS, Kit
    from fedsim.deployment.standing.study import require_standing
    from fedsim.scenario.document import read_document

    require_standing(own := Kit.open(kit, "server"))
    document = read_document(scenario, overrides or ())

    with importing():
        from fedsim.deployment.standing import submitting
        from fedsim.report.wording import command

    chosen = [] if sites is None else [site.strip() for site in sites.split(",")]
    study = submitting.submit(own, document, name, data, chosen)
    digest = study.digest[:_LEAST_DIGEST]
    print(f"Study {study.name} is submitted to {', '.join(study.cover.sites)}. Its digest is {digest}.")
    print(f"Its results will be in {from_here(study.results)}. To follow it: {command('deploy', 'status', kit)}")
    if not status_files.is_running(kit / RUNS):
        print(f"The server is not running. Start it: {command('deploy', 'server', kit)}")


def approve(
    kit: SiteKit,
    study: StudyArgument,
    digest: Annotated[str | None, typer.Option(help="Approve only the content that has this digest.")] = None,
) -> None:
    """Let a study run at this site. The approval holds for the study's present content, and no other."""
    from fedsim.cli.deploy_status import describe_review
    from fedsim.deployment.kit import Kit
    from fedsim.deployment.standing import consent

    found = consent.study_to_decide(Kit.open(kit, "site"), study, needs_review=True)
    review = consent.review_of(found)  # one that was rejected before its review has none
    present = review.digest if review else found.digest
    if digest is not None and (len(digest) < _LEAST_DIGEST or not present.startswith(digest)):
        raise InputError(f"--digest: the digest of study {found.name} is {present[:_LEAST_DIGEST]}. Read it again.")
    if review:
        print(describe_review(found, review))
    if digest is None and consent.is_unseen(found, present):
        consent.note_shown(found, present)
        raise InputError(f"study {found.name} has changed since it arrived. Read it, and then approve it again.")
    consent.decide(found, consent.Decision(is_approval=True, digest=present))
    doubt = " The problem above may keep it from running." if review and review.problem else ""
    print(f"Study {found.name} is approved.{doubt}")


def reject(
    kit: SiteKit,
    study: StudyArgument,
    reason: Annotated[str, typer.Option(metavar="TEXT", help="For the coordinator.")] = "",
) -> None:
    """Reject a study at this site. If it is running, the site sends nothing more."""
    from fedsim.deployment.kit import Kit
    from fedsim.deployment.standing import consent

    found = consent.study_to_decide(Kit.open(kit, "site"), study, needs_review=False)
    consent.decide(found, consent.Decision(is_approval=False, digest=found.digest, reason=reason))
    print(f"Study {found.name} is rejected.")


def status(
    kit: Annotated[Path, typer.Argument(help="The server's kit, or a site's.")],
    study: Annotated[str | None, typer.Argument(help="One study, in full.")] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON.")] = False,
) -> None:
    """Say who is connected, what awaits approval, how the studies are going, and the budget spent."""
    import json

    from fedsim.cli.deploy_status import describe_status
    from fedsim.deployment.kit import Kit
    from fedsim.deployment.status import status_of

    found = status_of(own := Kit.open(kit), study)
    print(json.dumps(found, indent=2) if as_json else describe_status(own, found, study is not None))


def cancel(kit: ServerKit, study: StudyArgument) -> None:
    """Take a study out of the queue, or stop it if it is running."""
    from fedsim.deployment.kit import Kit
    from fedsim.deployment.standing.study import find_study

    (found := find_study(Kit.open(kit, "server"), study)).cancel()
    print(f"Study {found.name} is cancelled.")


def retry(
    kit: ServerKit,
    study: StudyArgument,
    overrides: Annotated[
        list[str] | None,
        typer.Argument(metavar="[KEY=VALUE]...", help="Such as quorum=2, to go on without a site.", show_default=False),
    ] = None,
) -> None:
    """Resume a failed or stalled study from its last round. It keeps its approvals."""
    from fedsim.deployment.kit import Kit
    from fedsim.deployment.standing.study import find_study

    (found := find_study(Kit.open(kit, "server"), study)).retry(overrides or ())
    print(f"Study {found.name} is in the queue.")


# What `deploy server` and `deploy site` do with a standing kit.


def serve(
    own: "Kit", listener: socket.socket, overrides: Sequence[str], callbacks: Sequence[str], report: bool
) -> None:
    from fedsim.deployment import status_files
    from fedsim.deployment.kit import RUNS
    from fedsim.deployment.standing.process import load_ahead
    from fedsim.report import is_wanted

    with status_files.running(own.path / RUNS):
        load_ahead(is_wanted(report))
        with importing():
            from fedsim.deployment.standing.server import StandingServer

        StandingServer(own, overrides, callbacks, is_wanted(report)).serve(listener)


def take_part(
    own: "Kit", connection: "Connection", data: Sequence[str], tests: Sequence[str], overrides: Sequence[str]
) -> None:
    from fedsim.deployment import status_files
    from fedsim.deployment.kit import RUNS
    from fedsim.deployment.standing.process import load_ahead

    with status_files.running(own.path / RUNS):
        load_ahead()
        with importing():
            from fedsim.deployment.standing.offers import Offering
            from fedsim.deployment.standing.site import StandingSite

        StandingSite(own, Offering.checked(own, data, tests, overrides)).serve(connection)


def describe_offers(own: "Kit", data: Sequence[str], tests: Sequence[str], overrides: Sequence[str]) -> str:
    from fedsim.deployment.standing.offers import Offering

    offering = Offering.checked(own, data, tests, overrides)
    lines = [f"Offered{f' as {name!r}' * bool(name)}: {offer.data}" for name, offer in offering.offers.items()]
    return "\n".join([*lines, "Each study is tried on its file when it arrives, and `fedsim deploy status` shows it."])
