import json
import os
import signal
import sys

import pexpect
import psutil
import pytest
from transformers import GenerationConfig

from tests.server.harness import until
from tests.stream.vocabularies import PROSE, SPECIALS, TEMPLATE, save_model
from tieredkv.memory.files import read_header

UP, START_OF_LINE, ERASE_LINE = "\x1b[A", "\x01", "\x15"


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    """It never ends an answer by itself."""
    folder = save_model(tmp_path_factory.mktemp("model"), TEMPLATE)
    GenerationConfig(suppress_tokens=list(range(len(SPECIALS)))).save_pretrained(folder)
    return ["--model", str(folder), "--memory", "adaptive:budget=128"]


def test_a_conversation_on_a_terminal(model, command, tmp_path):
    (tmp_path / "a file.txt").write_text(PROSE[:3000], encoding="utf-16")
    assert command("chat", *model, "--state", "s", "--max-new-tokens", 3, stdin=b"Remembered\n").code == 0
    line = ["-m", "tieredkv", "chat", "--state", "s", "--max-new-tokens", "1000000", "--seed", "0"]
    environment = os.environ | {"TERM": "xterm", "OMP_NUM_THREADS": "1"}
    options = {"env": environment, "encoding": "utf-8", "codec_errors": "replace", "timeout": 120}
    # A shell's background job ignores Ctrl-C, and so would its children.
    child = pexpect.spawn(
        sys.executable, line, **options, preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL)
    )

    def enter(keys, expected):
        child.sendline(keys)
        child.expect(expected)
        found = child.match
        child.expect_exact("> ")
        return found

    def tokens(keys="/stats"):
        return int(enter(keys, r"([\d,]+) tokens; ")[1].replace(",", ""))

    try:
        child.expect(r"resumed after \d+ tokens.*> ")
        child.send(UP)
        child.expect("Remembered")  # the history came with the state
        # Python's readline misses a signal that comes before it is back to waiting for a key.
        until(lambda: psutil.Process(child.pid).status() == psutil.STATUS_SLEEPING)
        child.sendintr()  # drops the line, and no more
        child.expect_exact("> ")
        before = tokens(f"stats{START_OF_LINE}/")
        assert tokens(UP) == before

        enter("/read 'a file.txt'", r"read [\d,]+ tokens")
        with_file = tokens()
        child.sendline("Go on")
        child.expect(r"(?s)Go on.{200}")  # it streams
        child.sendintr()
        child.expect(r"stopped.*> ")
        assert tokens() > with_file + 10 > before + 500
        assert read_header(tmp_path / "s").tokens_seen > with_file

        enter("/undo", "taken back")
        child.send(UP)
        child.expect("/read 'a file.txt'")  # and not the message that was taken back
        assert tokens(f"{ERASE_LINE}/stats") == with_file
        enter("/read absent.txt", "error: cannot read absent.txt")
        enter("/nonsense", "no command /nonsense")
        child.sendeof()
        child.expect(pexpect.EOF)
        assert child.wait() == 0 and read_header(tmp_path / "s").tokens_seen <= with_file
    finally:
        child.close(force=True)


def test_pasted_lines_are_one_message(model, tmp_path):
    line = ["-m", "tieredkv", "chat", *model, "--state", str(tmp_path / "s"), "--max-new-tokens", "1", "--seed", "0"]
    child = pexpect.spawn(sys.executable, line, env=os.environ | {"TERM": "xterm"}, timeout=120)
    texts = ["one\n/undo\nthree", "/exit\n\n\tmake \\\n// all", "\n".join(f"line {n}" for n in range(40))]
    ways = [["\x1b[200~{}\x1b[201~", "\r"], ["{}\r"], ["{}", "\r"]]  # marked, and not; with its last line end or not
    try:
        child.expect_exact("\x1b[?2004h> ")  # the terminal is asked to mark what is pasted
        for text in texts:
            for way in ways:
                for keys in way:
                    child.send(keys.format(text.replace("\n", "\r")))
                child.expect(r"cut short.*> ")
        child.sendeof()
        child.expect(pexpect.EOF)
    finally:
        child.close(force=True)
    assert json.loads(read_header(tmp_path / "s").notes["history"]) == [text for text in texts for _ in ways]


def test_piped_lines_are_messages_of_their_own_and_the_last_is_not_lost(model, command):
    command("chat", *model, "--state", "s", "--max-new-tokens", 1, stdin=b"one\n\xff\ntwo\nthree\\\n")
    assert json.loads(read_header("s").notes["history"]) == ["one", "two", "three"]


def test_a_resumed_conversation_goes_on_as_an_unbroken_one(model, command):
    options = [*model, "--max-new-tokens", 12, "--system", "Be brief.", "--temperature", 0]
    first, second = PROSE[:700].replace("\n", "\\\n").encode() + b"\n", b"//and?\n"
    whole = command("chat", *options, stdin=first + second)
    parts = [command("chat", *options, "--state", "s", stdin=lines) for lines in (first, second)]
    assert whole.out == parts[0].out + parts[1].out and parts[1].out and "cut short" in whole.err
    assert "has begun already" in command("chat", "--state", "s", "--system", "Other.").err


def test_chat_and_run_open_each_others_states(model, command, tmp_path):
    (tmp_path / "book.txt").write_text(PROSE[:1500])
    greedy = ["--max-new-tokens", 6, "--temperature", 0]
    assert command("run", "book.txt", *model, "--state", "s").code == 0
    asked = command("run", "--from", "s", "--prompt", "Why?", "--max-new-tokens", 6).out
    assert command("chat", "--state", "s", *greedy, stdin=b"Why?\n").out == asked
    assert "nothing to continue" in command("run", "--state", "s").err
    again = command("chat", "--from", "s", *greedy, stdin=b"How?\n").out
    assert command("run", "--from", "s", "--prompt", "How?", "--max-new-tokens", 6).out == again


def test_what_cannot_chat_is_named(model, command, tmp_path):
    done = command("chat", *model, "--system", PROSE[:900], "--archive", "off")
    assert "system message is pinned, and does not fit" in done.err
    assert "no chat template" in command("chat", "--model", save_model(tmp_path / "base"), "--memory", "sink").err
