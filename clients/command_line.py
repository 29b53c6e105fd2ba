"""The entry point that the methods' own commands share."""

import sys

import typer

from fedsim import InputError


def new_app() -> typer.Typer:
    """A command group whose tracebacks show no local variables, which might hold a secret key."""
    return typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False)


def run_app(app: typer.Typer, arguments: list[str] | None = None) -> None:
    """Run a command. Bad input prints one line and exits with code 2, as `fedsim` does."""
    try:
        app(arguments)
    except InputError as error:
        print(f"error: {error}", file=sys.stderr)
        sys.exit(2)
