"""The official client against `tieredkv mcp`, and how `read` pages through a text."""

import asyncio
import random
import re
import sys
import threading
from pathlib import Path

import pytest
from mcp import Client, StdioServerParameters, stdio_client
from mcp.server.mcpserver.exceptions import ToolError

import tieredkv
from tests.documents.files import pdf
from tests.server.harness import until
from tieredkv.archive.archive import Archive
from tieredkv.collection import mirror, tools
from tieredkv.collection.collection import Collection


async def call(client, tool, is_error=False, **arguments):
    result = await client.call_tool(tool, arguments)
    assert result.is_error == is_error, result
    return result.content[0].text


def python(folder, *arguments):
    """The client passes on little of our environment, so without TIEREDKV_SEARCH a model would be downloaded."""
    environment = {"TIEREDKV_CACHE": str(folder / "cache"), "PYTHONPATH": str(Path(tieredkv.__file__).parents[1])}
    environment["TIEREDKV_SEARCH"] = "words"
    return StdioServerParameters(command=sys.executable, args=list(arguments), env=environment, cwd=folder)


@pytest.mark.parametrize("mode", ["auto", "legacy"])
def test_the_official_client_searches_and_reads_a_folder(tmp_path, mode):
    (docs := tmp_path / "docs").mkdir()
    (docs / "ferry.md").write_text("The ferry to Ålesund leaves at noon.\n", "utf-8")
    (docs / "report.pdf").write_bytes(pdf("First things.", "The budget is in zloty."))
    (docs / "broken.pdf").write_text("no PDF")
    for path in (docs / ".env", docs / "a.log", tmp_path / "outside.txt"):
        path.write_text("swordfish")
    command = python(tmp_path, "-X", "importtime", "-m", "tieredkv", "mcp", "docs", "--exclude", "*.log")
    strays = []

    async def on_message(message):
        strays.append(message)

    async def session(log):
        async with (
            asyncio.timeout(240),
            Client(stdio_client(command, log), mode=mode, message_handler=on_message) as client,
        ):
            assert {tool.name for tool in (await client.list_tools()).tools} == {"search", "read"}
            while "still being indexed" in (found := await call(client, "search", query="zloty", limit=1)):
                pass
            place = re.match(r"\[(.*)\]\n", found)[1]
            assert place == "docs/report.pdf, page 2"
            assert "zloty" in (text := await call(client, "read", source=place)) and "First" not in text
            assert "Ålesund" in await call(client, "read", source="docs/ferry.md")
            assert "docs/ferry.md\ndocs/report.pdf\n" in await call(client, "read", source="")
            assert "No passage matches" in await call(client, "search", query="swordfish")
            for source in ("docs/.env", "docs/a.log", "docs/../outside.txt", str(tmp_path / "outside.txt"), "/"):
                assert "No document is named" in await call(client, "read", True, source=source)
            assert "limit" in await call(client, "search", True, query="ferry", limit=0)
            (docs / "cat.md").write_text("The cat is called Ptolemy.")
            while "docs/cat.md" not in await call(client, "search", query="Ptolemy"):
                await asyncio.sleep(0.05)

    with (tmp_path / "log").open("w") as log:
        asyncio.run(session(log))
    said = (tmp_path / "log").read_text("utf-8")
    imported = {row.rpartition("|")[2].strip() for row in said.splitlines()}
    assert "mcp" in imported and not imported & {"torch", "transformers"}
    assert "skipped docs/broken.pdf" in said and "Traceback" not in said and not strays


ENDLESS_DOWNLOAD = """
import pathlib, threading
from tieredkv.archive import semantic
from tieredkv.cli import main
semantic._model = lambda name: pathlib.Path("loading").touch() or threading.Event().wait()
main()
"""


def test_the_reranker_loads_from_the_start_and_delays_no_connection(tmp_path):
    (tmp_path / "cat.md").write_text("The cat is called Ptolemy.")
    command = python(tmp_path, "-c", ENDLESS_DOWNLOAD, "mcp", "cat.md")

    async def session(log):
        async with asyncio.timeout(240), Client(stdio_client(command, log), mode="legacy") as client:
            until((tmp_path / "loading").exists)
            assert len((await client.list_tools()).tools) == 2

    with (tmp_path / "log").open("w") as log:
        asyncio.run(session(log))


def test_a_client_is_answered_while_the_first_indexing_runs(tmp_path, monkeypatch):
    (tmp_path / "cat.md").write_text("The cat is called Ptolemy.")
    finish, usual = threading.Event(), mirror.Document
    monkeypatch.setattr(mirror, "Document", lambda *given, **more: finish.wait(120) and usual(*given, **more))
    monkeypatch.setattr(tools, "PATIENCE", 0)
    served = Collection([str(tmp_path / "cat.md")], mirror.Options(tmp_path / "kept", print))

    async def session():
        async with Client(tools.create(served), mode="legacy") as client:
            assert "still being indexed" in await call(client, "search", query="cat")
            assert "still being indexed" in await call(client, "read", True, source="cat.md")
            monkeypatch.setattr(tools, "PATIENCE", 120)
            finish.set()
            assert await call(client, "search", query="cat") == "[cat.md, line 1]\nThe cat is called Ptolemy."

    with served.following():
        asyncio.run(session())


def read(archive, source, line=None, page=None, start=None):
    return tools.excerpt(archive, source, line, page, start)


@pytest.mark.parametrize("separators", [" ", " \n", ["\n\n", ". ", " "]])
def test_paging_gives_every_word_once_and_any_line_can_be_reached(separators):
    chance, archive = random.Random(0), Archive()
    text = "".join(f"wörd{number}{chance.choice(separators)}" for number in range(4000))
    archive.add(text, "a.txt", skimmed=True)
    pieces = [read(archive, "a.txt")]
    while more := re.search(r"start=(\d+)\.\]$", pieces[-1]):
        pieces.append(read(archive, "a.txt, lines 1-2", start=int(more[1])))
    assert 4 < len(pieces) < 10 and max(map(len, pieces)) < tools.PIECE + 200 and pieces[-1].endswith("[The end.]")
    assert re.findall(r"wörd\d+", "".join(pieces)) == re.findall(r"wörd\d+", text)
    lines = [(number, line) for number, line in enumerate(text.split("\n"), 1) if line]
    for number, line in [lines[0], lines[-1], *chance.choices(lines, k=60)]:
        head, _, body = read(archive, "a.txt", line=number).partition("\n")
        assert re.match(rf"\[a.txt, lines? {number}\b", head) and body.startswith(line[:100])


@pytest.fixture
def archive():
    archive = Archive()
    for page in (1, 2, 4):
        archive.add(f"Text of page {page}.\n", "docs/a, page 1.pdf", page, skimmed=True)
    for section in ("sheet Plan", "sheet Costs, 2030"):
        archive.add(f"Text of {section}.\n", "docs/[b].xlsx", skimmed=True, section=section)
    archive.add("One.\nTwo.\n", "docs/c.md", skimmed=True)
    archive.close()
    return archive


def test_every_place_leads_to_its_text(archive):
    for passage in map(archive.passage, range(archive.count)):
        for place in (passage.place, f"[{passage.place}]"):
            assert read(archive, place).startswith(f"[{passage.place}]\n{passage.text.strip()}")
    assert read(archive, "docs/a, page 1.pdf", page=3).startswith("[docs/a, page 1.pdf, page 4]")


@pytest.mark.parametrize(
    ("source", "options", "message"),
    [
        ("C.md", {}, "Did you mean 'docs/c.md'"),
        ("docs/c.md", {"line": 3}, "past the end of docs/c.md, which has 10 characters, to line 2"),
        ("docs/c.md", {"start": 10}, "past the end"),
        ("docs/c.md", {"page": 1}, "has no pages"),
        ("docs/a, page 1.pdf", {"page": 5}, "to page 4"),
        ("docs/[b].xlsx, sheet Other", {}, "has no part 'sheet Other'"),
    ],
)
def test_an_error_says_what_to_ask_for_instead(archive, source, options, message):
    with pytest.raises(ToolError, match=message):
        read(archive, source, **options)
