"""`tieredkv search`."""

import json
from pathlib import Path
from typing import Annotated

import typer

from tieredkv.archive.passage import Passage
from tieredkv.cli import startup
from tieredkv.cli.console import printable, tell, write
from tieredkv.errors import StateError


def search(
    state: Annotated[Path, typer.Argument(metavar="STATE", help="A saved state that has an archive.")],
    query: Annotated[str, typer.Argument(metavar="QUERY", help="Words or a question. Nothing in it is syntax.")],
    limit: Annotated[int, typer.Option(metavar="N", min=1, help="The most passages to show.")] = 5,
    as_json: Annotated[bool, typer.Option("--json", help="Print a JSON list.")] = False,
) -> None:
    """Find passages in a state's archive, best first. It loads no language model."""
    from tieredkv import container
    from tieredkv.archive import ranking, storage

    startup.check_text("the query", query)
    with container.opened(state) as file:
        if not file:
            from tieredkv.memory.files import read_header

            read_header(state)  # names the fault of a file that is no state
            raise StateError(f"{state} has no archive: `run` or `chat` gives it one with --archive SIZE")
        archive = storage.load(file)
    passages = ranking.search(archive, query, limit)
    if as_json:
        print(json.dumps([passage._asdict() | {"place": passage.place} for passage in passages], indent=1))
    else:
        show_passages(passages)


def show_passages(passages: list[Passage]) -> None:
    write("\n".join(printable(f"{passage.place}\n{passage.text.strip()}\n") for passage in passages))
    if not passages:
        tell("nothing in the archive matches")
