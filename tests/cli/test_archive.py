import json
import stat
import weakref
from pathlib import Path

import pytest

from tests.cli.test_run import assert_refused, folders, loads  # noqa: F401 (fixtures)
from tests.stream.vocabularies import PROSE, TEMPLATE, record, script, tokenizer_of, whole
from tieredkv import Stream
from tieredkv.cli.terminal import Terminal
from tieredkv.memory.files import read_header

SHORT = ("--max-new-tokens", 3)
QUESTION = ("--prompt", "Who signed the lease?", *SHORT)
ANSWERED = ("--prompt", "Who signed the lease?", "--max-new-tokens", 8)


@pytest.fixture
def call(command, folders):  # noqa: F811
    Path("papers").mkdir()
    Path("papers/lease.txt").write_text("Terms\n\nThe lease was signed by Odalys Ferreira.\n")
    Path("papers/manual.html").write_text(f"<script>walrus()</script><pre>{PROSE[:1500]}</pre>")
    Path("papers/scan.pdf").write_bytes(b"%PDF-1.4 broken")

    def succeed(name, *arguments, lines=(), code=0):
        model = ("--model", folders["chat"], "--memory", "adaptive:budget=256") if name in ("run", "chat") else ()
        done = command(name, *arguments, *model, stdin="".join(line + "\n" for line in lines).encode())
        assert done.code == code, done.err
        return done

    return succeed


@pytest.fixture
def read(loads):  # noqa: F811
    """What the last model that was loaded has read."""
    seen = []
    loads.append(lambda model: seen.append(record(model)))
    return lambda: tokenizer_of("bytes", TEMPLATE).decode(seen[-1])


@pytest.fixture
def saying(loads):  # noqa: F811
    """Makes each model that is loaded begin its answer with a text."""
    tokenizer = tokenizer_of("bytes", TEMPLATE)
    return lambda text: loads.append(
        lambda model: script(model, [*whole(tokenizer, text), *tokenizer.encode("<|im_end|>")])
    )


def found(call, query):
    return [(each["source"], each["text"]) for each in json.loads(call("search", "s", query, "--json").out)]


def test_a_folder_is_read_by_name_and_answers_name_their_sources(call, read, saying):
    assert "skipped papers/scan.pdf" in call("run", "papers", "--state", "s").err
    assert "[From papers/lease.txt]\nTerms" in read() and "[From papers/manual.html]" in read()
    assert "walrus" not in read() and stat.S_IMODE(Path("s").stat().st_mode) == 0o600

    assert "has no source" in call("run", "--from", "s", *QUESTION).err and "Odalys" in read()  # it is shown, in vain
    saying("Odalys")
    said = call("run", "--from", "s", *ANSWERED, "--quotes").err
    quote = "tieredkv:   papers/lease.txt, line 3: The lease was signed by Odalys Ferreira.\n"
    assert (
        f"sources: papers/lease.txt, lines 1-3\n{quote}" in said and "an archive of" in said and "at most" not in said
    )
    assert quote not in call("run", "--from", "s", *ANSWERED).err
    assert "has no source" in call("run", "--from", "s", "--prompt", "Do walruses swim?", *SHORT).err
    assert "source" not in call("run", "--from", "s", *QUESTION, "--archive", "off").err and "Ferreira" not in read()
    assert "papers/lease.txt" in call("inspect", "s").out


def test_a_citation_names_the_message_of_a_mailbox(call, read, saying):
    letters = ["Hello.", "The lease was signed by Odalys Ferreira."]
    Path("in.mbox").write_text("".join(f"From ann\nTo: bo@example.org\n\n{text}\n\n" for text in letters))
    call("run", "in.mbox", "papers/manual.html", "--state", "s")
    (passage,) = json.loads(call("search", "s", "Odalys", "--json").out)
    assert (passage["section"], passage["place"]) == ("message 2", "in.mbox, message 2")
    saying("Odalys")
    assert "in.mbox, message 2" in call("run", "--from", "s", *ANSWERED).err
    assert "[From in.mbox, message 2]\n" in read()


def test_escaped_json_is_found_by_its_letters(call):
    Path("a.json").write_text(json.dumps(["In Zürich", "東京", "fine😀", "first\nMünchen"]))
    call("run", "a.json", "--state", "s")
    for query in ("Zürich", "東京", "😀", "München"):
        assert [source for source, _ in found(call, query)] == ["a.json"]
    assert not found(call, "🎉")


def test_a_text_that_fits_gets_the_same_tokens_without_an_archive(call, read):
    results = [(call("run", "papers/lease.txt", *QUESTION, "--archive", size).out, read()) for size in ("off", "1MiB")]
    assert results[0] == results[1]


def test_a_summary_reads_a_skimmed_file_through_and_names_no_source(call, read):
    done = call("run", "papers/manual.html", "--skim", "--prompt", "Summarise this document.", *SHORT)
    assert "reading papers/manual.html through" in done.err and "source" not in done.err and PROSE[:1400] in read()


def test_the_allowance_can_be_set(call, read):
    def shown(*option):
        call("run", "papers", "--skim", "--prompt", "What is an assignment to a target?", *SHORT, *option)
        return len(read())

    assert shown("--passage-tokens", 2000) > shown() + 200


def test_raw_takes_markup_as_text(call, read):
    call("run", "papers/manual.html", "--raw", "--state", "s")
    assert "user\n<script>walrus()" in read()


def test_skimming_reads_nothing_and_search_loads_no_model(call, read, loads, saying):  # noqa: F811
    assert "skimmed" in call("run", "papers", "--skim", "--state", "s").err and read() == ""
    saying("Odalys")
    assert "sources: papers/lease.txt" in call("run", "--from", "s", *ANSWERED).err
    loads.append(lambda _: pytest.fail("a model was loaded"))
    assert call("search", "s", 'NOT "Odalys*').out.startswith("papers/lease.txt, lines 1-3\nTerms")
    assert found(call, "walrus") == [] and "nothing" in call("search", "s", "walrus").err
    assert "papers/manual.html" in call("inspect", "s").out


def test_a_file_that_is_read_again_replaces_its_passages(call):
    call("run", "papers/lease.txt", "--state", "s")
    Path("papers/lease.txt").write_text("The lease was signed by Bram Okafor.")
    assert "replaced the earlier text of 1 file" in call("run", Path("papers").resolve(), "--skim", "--state", "s").err
    assert found(call, "lease") == [("papers/lease.txt", "The lease was signed by Bram Okafor.")]


def test_a_file_is_known_by_where_it_is_and_not_by_its_name(call, monkeypatch, tmp_path):
    for month in ("jan", "feb"):
        (tmp_path / month).mkdir()
        monkeypatch.chdir(tmp_path / month)
        Path("notes.txt").write_text(f"The walrus of {month}.")
        assert "replaced" not in call("run", "notes.txt", "--state", "../s").err
    monkeypatch.chdir(tmp_path)
    Path("jan/notes.txt").write_text("The walrus of January.")
    call("run", "jan/notes.txt", "--state", "s")
    expected = [(str(tmp_path / "feb/notes.txt"), "The walrus of feb."), ("notes.txt", "The walrus of January.")]
    assert sorted(found(call, "walrus")) == expected


def test_a_base_model_continues_a_prompt_unbroken_and_looks_up_a_question(call, command, folders, read):  # noqa: F811
    def run(prompt, *more):
        return command(
            "run", "papers", "--model", folders["base"], "--memory", "sink:4,252", *SHORT, "--prompt", prompt, *more
        )

    for prompt in ("The lease was signed by", "\n"):
        assert (done := run(prompt)).out == run(prompt, "--archive", "off").out and "source" not in done.err
    for arguments in (["Who signed the lease?"], ["The lease was signed by", "--archive", "1MiB"]):
        run(*arguments)
        assert read().count("Odalys") == 2


def test_a_mistyped_forget_does_not_empty_a_memory_that_is_the_only_copy(call):
    call("run", "papers", "--archive", "off", "--state", "s")
    before = read_header("s").tokens_seen
    assert "same command again" in call("chat", "--state", "s", "--archive", "1MiB", lines=["/forget\tno\0such"]).err
    assert read_header("s").tokens_seen == before
    call("chat", "--state", "s", "--archive", "1MiB", lines=["/forget walrus"] * 2)
    assert read_header("s").tokens_seen == 0


def test_a_full_archive_says_so(call):
    Path("long").write_text(PROSE)
    done = call("run", "long", "--skim", "--archive", "8KiB", "--state", "s")
    assert done.err.startswith("tieredkv: the archive is full at 8 KiB") and "dropped its oldest" in done.err
    assert "of at most 8 KiB, having dropped" in call("run", "--state", "s", *QUESTION).err


def test_a_state_keeps_what_it_has(call):
    call("run", "papers/manual.html", "--archive", "off", "--state", "s")
    assert "archive" not in call("run", "papers/lease.txt", "--state", "s").err
    assert_refused(call("search", "s", "lease", code=1), "has no archive")
    assert_refused(call("run", "papers/lease.txt", "--skim", "--state", "s", code=1), "needs an archive")
    call("run", "papers/lease.txt", "--state", "s", "--archive", "1MiB")
    assert_refused(call("run", "--state", "s", "--archive", "off", code=1), "would lose text")
    assert found(call, "Odalys")


def test_an_answer_with_sources_that_was_cut_short_goes_on(call, read):
    call("run", "papers", "--state", "s")
    assert "cut short" in call("run", "--state", "s", *QUESTION).err and "Odalys" in read()
    assert "wrote 3 tokens" in call("run", "--state", "s", *SHORT).err


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["run", "papers", "--archive", "big"], "size"),
        (["chat", "--archive", "0"], "size"),
        (["run", "papers", "--skim"], "--skim"),
        (["run", "papers", "--skim", "--archive", "off", "--state", "s"], "--skim"),
        (["run", "papers/scan.pdf"], "scan.pdf"),
        (["run", "papers", "--encoding", "klingon"], "klingon"),
        (["search", "absent", "x"], "absent"),
        (["search", "papers/lease.txt", "x"], "not a state"),
    ],
)
def test_bad_input_is_refused_before_a_model_loads(call, loads, arguments, cause):  # noqa: F811
    loads.append(lambda _: pytest.fail("a model was loaded"))
    assert_refused(call(*arguments, code=1), cause)


def test_chat_searches_pins_and_forgets(call, read):
    lines = ["My password is Hunter2.", "/pin Hunter2 is secret", "/pin Use Latin.", "/read papers", "/search Hunter2"]
    done = call("chat", "--state", "s", *SHORT, lines=[*lines, "What is my password?"])
    assert "turn 1, user\nMy password is Hunter2." in done.out and 'in turn 1, I wrote: "My password' in read()
    assert "Use Latin." in read() and b"Hunter2" in Path("s").read_bytes()

    done = call("chat", "--state", "s", *SHORT, lines=["Is it hunter2?", "/forget Hunter2", "/undo", "/stats"])
    assert "nothing to undo" in done.err and "an archive of" in done.out
    assert b"hunter2" not in Path("s").read_bytes().lower()
    assert "/read papers" in read_header("s").notes["history"]

    done = call("chat", "--state", "s", *SHORT, lines=["/forget ./papers/lease.txt", "Hello"])
    assert "Use Latin." in read() and found(call, "Odalys") == [] and found(call, "assert")


def test_undo_takes_a_turn_out_of_the_archive(call):
    call("chat", "--state", "s", *SHORT, lines=["The walrus sleeps.", "The heron fishes.", "/undo"])
    assert found(call, "walrus heron") == [("conversation", "The walrus sleeps.")]


def test_forget_shows_what_went(call):
    done = call("chat", *SHORT, lines=["My lock code is 4821.", "/pin It is 4821.", "/forget 4821"])
    assert "turn 1, user: My lock code is 4821.\n" in done.err and "the note: It is 4821.\n" in done.err


@pytest.mark.parametrize(
    "lines",
    [
        ["It is Hunter2.", "/undo"],
        ["It is \\", "Hunter2.", "/search Hunter2", "/undo"],
        ["/pin Hunter2", "/undo"],
        ["/pin Hunter2", "/unpin"],
        ["/pin " + "Hunter2 " * 200],
        ["/Hunter2", "/read Hunter2", "/undo Hunter2", "/stats Hunter2"],
    ],
)
def test_a_line_that_is_taken_back_or_refused_is_not_in_the_state(call, lines):
    call("chat", "--state", "s", *SHORT, lines=["Hello", "Hi", *lines, "Bye"])
    history = json.loads(read_header("s").notes["history"])
    assert b"Hunter2" not in Path("s").read_bytes() and (history[0], history[-1]) == ("Hello", "Bye")


def test_a_message_that_is_stopped_before_its_answer_is_not_in_the_state(call, monkeypatch):
    usual = Stream.ask

    def ask(stream, question, *arguments, **options):
        if "Hunter2" in question:
            raise KeyboardInterrupt
        return usual(stream, question, *arguments, **options)

    monkeypatch.setattr(Stream, "ask", ask)
    assert "stopped" in call("chat", "--state", "s", *SHORT, lines=["It is Hunter2.", "Bye"]).err
    assert b"Hunter2" not in Path("s").read_bytes()


def test_a_chat_lets_go_of_the_archive_and_the_memory_that_had_a_forgotten_text(call, monkeypatch):
    call("chat", "--state", "s", *SHORT, lines=["It is Hunter2.", "Bye"])
    loaded, alive, usual = [], [], Stream.load

    def load(*arguments, **options):
        stream = usual(*arguments, **options)
        loaded.extend(map(weakref.ref, (stream.archive, stream.cache)))
        return stream

    monkeypatch.setattr(Stream, "load", load)
    monkeypatch.setattr(Terminal, "_stats", lambda _: alive.extend(each() for each in loaded))
    call("chat", "--state", "s", *SHORT, lines=["/forget Hunter2", "/stats"])
    assert alive == [None, None]
