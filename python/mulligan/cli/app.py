"""The `mulligan` program: its commands, and how failures reach the user."""

import os
import signal
import sys
from typing import Annotated, NoReturn

import typer

from mulligan.cli import advise, move, observe, run
from mulligan.errors import MulliganError, say

app = typer.Typer(pretty_exceptions_enable=False, rich_markup_mode=None)
app.command(context_settings={"allow_interspersed_args": False})(run.run)
for _command in (
    *(observe.status, observe.log, observe.events, observe.inject),
    *(move.checkpoint, move.suspend, move.resume, move.migrate, move.export),
    *(advise.report, advise.doctor, advise.plan),
):
    app.command()(_command)


@app.callback(invoke_without_command=True)
def _program(
    context: typer.Context,
    version: Annotated[bool, typer.Option("--version", help="Print the version and exit.")] = False,
) -> None:
    """Let an unmodified PyTorch job survive GPU and network faults by redoing one minibatch."""
    if version:
        from importlib import metadata

        print("mulligan", metadata.version("mulligan"))
        raise typer.Exit
    if context.invoked_subcommand is None:
        print(context.get_help(), file=sys.stderr)
        raise typer.Exit(2)


def main() -> NoReturn:
    try:
        try:
            code = app(prog_name="mulligan", standalone_mode=False)
        except MulliganError as error:
            say(str(error))
            code = error.status
        except typer.TyperException as error:
            say(" ".join(error.format_message().split()))
            code = error.exit_code
        if sys.stdout is not None:
            sys.stdout.flush()
    except KeyboardInterrupt:
        code = 128 + signal.SIGINT
    except BrokenPipeError:
        os._exit(1)  # An ordinary exit would flush again, and complain.
    sys.exit(code)
