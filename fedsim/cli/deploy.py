"""The `fedsim deploy` commands."""

import math
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from fedsim.cli import studies
from fedsim.cli.options import CallbackOption, NoReportOption, OverridesArgument, ReadingArgument
from fedsim.common.errors import InputError, RunError
from fedsim.common.files import from_here

if TYPE_CHECKING:
    from fedsim.deployment.connection import Connection
    from fedsim.deployment.kit import Kit

app = typer.Typer(no_args_is_help=True, rich_markup_mode=None, help="Run one scenario or many on real machines.")

KitsArgument = Annotated[Path, typer.Argument(help="The folder that `deploy init` made.")]
SiteArgument = Annotated[str, typer.Argument(help="The site's name.")]


@app.command()
def init(
    address: Annotated[str, typer.Option(metavar="HOST:PORT", help="Where the sites reach the server.")],
    sites: Annotated[str, typer.Option(metavar="A,B,C", help="The sites' names.")],
    scenario: Annotated[
        str | None, typer.Argument(help="The one scenario to run. [default: none; the machines stay up for studies]")
    ] = None,
    overrides: OverridesArgument = None,
    out: Annotated[Path, typer.Option(help="A new folder for the kits.")] = Path("kits"),
) -> None:
    """Make a kit for the server and one for each site."""
    from fedsim.deployment.address import Address
    from fedsim.scenario.document import read_document

    document = None if scenario is None else read_document(scenario, overrides or ())
    reached, packed = Address.parse(address, "--address"), None

    from fedsim.deployment import issuing

    issuing.check_names(names := [name.strip() for name in sites.split(",")], "--sites")
    if document:
        from fedsim.deployment.packing import pack_for_kits

        packed = pack_for_kits(document, names)
    issuing.make_kits(out, packed, reached, names)
    print(f"Wrote {out}. Each kit has its own key and a README.md. Copy each to its machine by a private route.")
    if packed and packed.files:
        print(f"Every kit has a copy of {', '.join(str(from_here(path)) for path in packed.files.values())}.")
    print(f"  on the coordinator: fedsim deploy server {out / issuing.SERVER}")
    for name in names:
        print(f"  at site {name}: fedsim deploy site {out / issuing.SITES / name} --data FILE")
    if not packed:
        print(f"  then, for each study: fedsim deploy submit {out / issuing.SERVER} STUDY.yaml")


@app.command()
def add(kits: KitsArgument, site: SiteArgument) -> None:
    """Make a kit for one more site, or a new one for a revoked site."""
    from fedsim.deployment import issuing, kit
    from fedsim.deployment.standing.study import prospects_of_newcomer

    print(f"Wrote {issuing.add_site(kits, site)}.")
    print(f"If the server runs from a copy of its kit, copy {kits / issuing.SERVER / kit.ADMITTED / site}.pub there.")
    if (server := kit.Kit.open(kits / issuing.SERVER)).is_standing:
        print(*prospects_of_newcomer(server, site), sep="\n")


@app.command()
def revoke(
    kits: Annotated[Path, typer.Argument(help="The kits' folder, or the server's kit.")], site: SiteArgument
) -> None:
    """Revoke a site's key. It takes effect even in a run that is under way."""
    from fedsim.deployment import issuing

    print(
        f"{issuing.revoke_site(kits, site)} no longer admits {site}. If the server runs from a copy, revoke it there."
    )


@app.command()
def renew(kits: KitsArgument) -> None:
    """Give the server a new certificate. The sites' kits stay as they are."""
    from fedsim.deployment import issuing

    print(f"Wrote server.crt and server.key in {issuing.renew(kits)}. The server reads them when it starts.")


@app.command()
def server(
    kit: Annotated[Path, typer.Argument(help="The server's kit.")],
    overrides: Annotated[
        list[str] | None,
        typer.Argument(metavar="[KEY=VALUE]...", help="Such as quorum=2 or runtime.timeout=600.", show_default=False),
    ] = None,
    out: Annotated[Path | None, typer.Option(help="The run folder. [default: a new one under runs/]")] = None,
    resume: Annotated[bool, typer.Option("--resume", help="Continue the run in that folder, or the latest.")] = False,
    listen: Annotated[
        str | None, typer.Option(metavar="HOST:PORT", help="[default: the kit's port, on every interface]")
    ] = None,
    callbacks: CallbackOption = None,
    no_report: NoReportOption = False,
) -> None:
    """Coordinate the sites: for the kit's one run, or for each study that is submitted."""
    from fedsim.deployment.address import Address
    from fedsim.deployment.kit import Kit

    own = Kit.open(kit, "server")
    if own.is_standing and out:
        raise InputError(f"--out: a standing server writes each study to {kit / 'studies'}. Remove it.")
    with (Address.parse(listen, "--listen") if listen else own.address.to_listen_on()).listen() as listener:
        if own.is_standing:
            studies.serve(own, listener, overrides or (), callbacks or (), not no_report)
            return

        from fedsim.cli.progress import run_and_print
        from fedsim.deployment.server import OWN_KEYS, KitServer

        document = own.document(overrides or (), (*OWN_KEYS, "rounds") if resume else OWN_KEYS)
        run_and_print(document, out, resume, callbacks or (), not no_report, KitServer(own, listener))


@app.command()
def site(
    kit: Annotated[Path, typer.Argument(help="This site's kit.")],
    data: Annotated[
        list[str] | None,
        typer.Option(
            metavar="FILE",
            help="This site's rows, in any form that data.source takes. A standing site may add more as NAME=FILE.",
        ),
    ] = None,
    overrides: ReadingArgument = None,
    test: Annotated[
        list[str] | None, typer.Option(metavar="FILE", help="Test rows, in place of a share of --data.")
    ] = None,
    check: Annotated[
        bool, typer.Option("--check", help="Test the set-up, and list what would leave the site.")
    ] = False,
    ca: Annotated[Path | None, typer.Option(metavar="FILE", help="Also trust this certificate authority.")] = None,
    wait: Annotated[
        float | None, typer.Option(metavar="SECONDS", min=0, help="Give up on an unreachable server. [default: never]")
    ] = None,
) -> None:
    """Take part with this site's own rows: in the kit's one run, or in each study that the site approves."""
    from fedsim.deployment.connection import Connection
    from fedsim.deployment.kit import SITE_KEY, Kit

    own = Kit.open(kit, "site")
    own.warn_if_exposed(SITE_KEY)
    connection = Connection(own, ca, 0 if check else math.inf if wait is None else wait)
    if not own.is_standing:
        _take_part_once(own, connection, data or (), test or (), overrides or (), check)
    elif check:
        print(studies.describe_offers(own, data or (), test or (), overrides or ()), flush=True)
        _test_connection(own, connection, "the files are there")
    else:
        studies.take_part(own, connection, data or (), test or (), overrides or ())


def _take_part_once(
    own: "Kit",
    connection: "Connection",
    data: Sequence[str],
    tests: Sequence[str],
    overrides: Sequence[str],
    check: bool,
) -> None:
    if data[1:] or tests[1:]:
        raise InputError("--data, --test: this kit's run takes each only once. To read several files, give a pattern.")

    from fedsim.deployment.kit import RUNS
    from fedsim.deployment.own_rows import OwnRows
    from fedsim.deployment.site import Site
    from fedsim.deployment.trial import describe_site
    from fedsim.report.validation import joining_verdict
    from fedsim.store.result import Run

    rows = OwnRows(own, next(iter(data), None), next(iter(tests), None), overrides)
    if check:
        print(describe_site(own, rows), flush=True)
        _test_connection(own, connection, "the data fits")
        return
    rows.read()
    (worker := Site(own, rows, own.path / RUNS)).serve(connection)
    print("The run has ended." + (f" This site's results are in {from_here(worker.result)}" if worker.result else ""))
    if worker.result and (verdict := joining_verdict(Run(worker.result))):
        print(verdict)


def _test_connection(own: "Kit", connection: "Connection", so_far: str) -> None:
    try:
        connection.test()
    except (InputError, RunError) as error:
        raise type(error)(f"{so_far}, but {error}") from None
    print(f"The server at {own.address} answers. Its certificate, this site's key and this clock are in order.")


for command in (studies.submit, studies.approve, studies.reject, studies.status, studies.cancel, studies.retry):
    app.command()(command)
