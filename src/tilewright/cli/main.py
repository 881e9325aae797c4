"""The ``tilewright`` command. It exits with 0, with 1 for a failed check or bad input, and with 2 for bad usage."""

import re
import sys
from importlib import metadata
from typing import Annotated

import typer

from tilewright.cli.bench import bench
from tilewright.cli.check import check
from tilewright.cli.compile import compile
from tilewright.cli.generate import generate
from tilewright.cli.improve import improve
from tilewright.cli.kernel import kernel
from tilewright.cli.learn import learn
from tilewright.cli.opt import WithPasses, opt
from tilewright.cli.report import report
from tilewright.cli.run import run
from tilewright.cli.terminal import error_text
from tilewright.cli.tune import tune
from tilewright.errors import Error

app = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False, rich_markup_mode=None)
for _command in (run, compile, check, report, bench, tune, generate, kernel, improve, learn):
    app.command()(_command)
app.command(
    cls=WithPasses,
    context_settings={"allow_extra_args": True, "ignore_unknown_options": True},
    options_metavar="[FILE] [OPTIONS]",
)(opt)


def _show_version(asked: bool) -> None:
    if asked:
        print(f"tilewright {metadata.version('tilewright')}")
        raise typer.Exit


@app.callback()
def _overview(
    version: Annotated[
        bool, typer.Option("--version", callback=_show_version, is_eager=True, help="Show the version.")
    ] = False,
) -> None:
    """A tensor compiler: PyTorch, StableHLO and TTIR to native code and Tenstorrent programs."""


def main(arguments: list[str] | None = None) -> None:
    arguments = sys.argv[1:] if arguments is None else arguments
    if arguments[:1] == ["opt"]:  # mlir-opt takes one dash or two
        arguments = [f"-{each}" if re.match(r"-[a-z][a-z-]{2,}", each) else each for each in arguments]
    try:
        app(arguments, prog_name="tilewright")
    except Error as error:
        print(error_text(error), file=sys.stderr)
        raise SystemExit(1) from None
