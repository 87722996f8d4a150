"""The `tieredkv` command. Its modules import whatever is slow only where it is needed, so that it starts quickly."""

import gc
from typing import Annotated

import typer

from tieredkv.cli.calibrate import calibrate
from tieredkv.cli.chat import chat
from tieredkv.cli.compare import compare
from tieredkv.cli.console import tell, telling_warnings, use_utf8
from tieredkv.cli.inspect import inspect
from tieredkv.cli.mcp import mcp
from tieredkv.cli.run import run
from tieredkv.cli.search import search
from tieredkv.cli.serve import serve
from tieredkv.cli.tune import tune
from tieredkv.errors import TieredKVError, explaining_imports

app = typer.Typer(
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)
for _command in (run, chat, search, serve, mcp, inspect, compare, calibrate, tune):
    app.command()(_command)


def _print_version(wanted: bool) -> None:
    if wanted:
        from importlib.metadata import version

        print(f"tieredkv {version('tieredkv')}")
        raise typer.Exit


@app.callback()
def _root(
    _: Annotated[
        bool, typer.Option("--version", callback=_print_version, is_eager=True, help="Show the version and exit.")
    ] = False,
) -> None:
    """Let a stock language model read and write text of any length in a memory of fixed size."""


def main(arguments: list[str] | None = None) -> None:
    """Always ends in SystemExit. typer itself turns Ctrl-C into 130 and a closed pipe into 1."""
    use_utf8()
    gc.set_threshold(50_000)  # imports and vocabularies make many objects, and no garbage
    try:
        with telling_warnings(), explaining_imports():
            app(arguments, prog_name="tieredkv")
    except TieredKVError as error:
        tell(f"error: {error}")
        raise SystemExit(1) from None
