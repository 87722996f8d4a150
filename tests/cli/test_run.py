import errno
import io
import os
import sys
from pathlib import Path

import pytest

from tests.stream.vocabularies import PROSE, TEMPLATE, record, save_model, script, template_of, tokenizer_of, whole
from tieredkv import Stream
from tieredkv.cli import inputs, main
from tieredkv.cli.loading import load_model, load_runtime
from tieredkv.memory.files import read_header

TEXT = PROSE[:1500]  # several budgets long
SPEC = "adaptive:budget=128"
SHORT = ("--max-new-tokens", 12)


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    root = tmp_path_factory.mktemp("models")
    return {"base": save_model(root / "base"), "chat": save_model(root / "chat", TEMPLATE)}


@pytest.fixture
def loads(monkeypatch):
    """Functions to apply to each model that `run` loads."""
    hooks = []

    def load(*options, **named):
        runtime = load_runtime(*options, **named)
        for hook in hooks:
            hook(runtime.model)
        return runtime

    monkeypatch.setattr(sys.modules["tieredkv.cli.startup"], "load_runtime", load)
    return hooks


@pytest.fixture
def run(command):
    Path("doc").write_text(TEXT)

    def succeed(*arguments, **options):
        done = command("run", *arguments, **options)
        assert done.code == 0, done.err
        return done

    return succeed


def fresh(folder):
    return "--model", folder, "--memory", SPEC


def assert_refused(done, cause):
    assert (done.code, done.out, done.err.count("\n")) == (1, "", 1)
    assert cause in done.err


def test_a_file_is_continued_as_by_a_stream(run, folders):
    stream = Stream(*load_model(str(folders["base"])), SPEC)
    stream.feed(TEXT)
    read = stream.tokens
    expected = "".join(stream.generate(12))
    assert stream.cache.counts["merges"] > 0
    done = run("doc", *fresh(folders["base"]), *SHORT)
    assert done.out == expected.removesuffix("\n") + "\n"
    assert f"read {read:,} tokens" in done.err
    assert f"{stream.cache.nbytes:,} bytes" in done.err


def test_files_and_standard_input_are_read_as_one_text(run, folders):
    Path("start").write_text(TEXT[:701])
    options = (*fresh(folders["base"]), *SHORT)
    expected = run("doc", *options).out
    assert run(*options, stdin=TEXT.replace("\n", "\r\n").encode("utf-16")).out == expected
    assert run("start", "-", *options, stdin=TEXT[701:].encode()).out == expected


@pytest.mark.parametrize("kind", ["base", "chat"])
def test_a_document_is_read_once_and_asked_about_many_times(run, folders, kind):
    assert run("doc", *fresh(folders[kind]), "--state", "s").out == ""
    saved, answers = Path("s").read_bytes(), set()
    for question in ("Why?", "What is an assertion?"):
        answer = run("--from", "s", "--prompt", question, *SHORT).out
        assert answer == run("doc", *fresh(folders[kind]), "--prompt", question, *SHORT).out
        answers.add(answer)
    assert len(answers) == 2
    assert Path("s").read_bytes() == saved


@pytest.mark.parametrize("kind", ["base", "chat"])
def test_reading_and_writing_can_both_be_spread_over_runs(run, folders, kind):
    Path("start").write_text(TEXT[:701])
    Path("end").write_text(TEXT[701:])
    run("start", *fresh(folders[kind]), "--state", "s")
    first = run("end", "--state", "s", "--max-new-tokens", 5).out
    second = run("--state", "s", "--max-new-tokens", 7).out
    assert (first + second).replace("\n", "") == run("doc", *fresh(folders[kind]), *SHORT).out.replace("\n", "")


def test_turns_across_runs_are_well_formed(run, folders, loads):
    tokenizer, reads = tokenizer_of("bytes", TEMPLATE), []
    answers = [*whole(tokenizer, "Yes"), tokenizer.convert_tokens_to_ids("<|im_end|>")]
    run("doc", *fresh(folders["chat"]), "--state", "other")  # a first run calibrates, which would be recorded too
    loads += [lambda model: reads.append(record(model))]
    run("doc", *fresh(folders["chat"]), "--pin", "Be brief.", "--state", "s")
    loads += [lambda model: script(model, list(answers))]
    assert run("--state", "s", "--prompt", "Is it?").out == "Yes\n"
    cut = run("--state", "s", "--prompt", "Sure?", "--max-new-tokens", 1)
    assert "cut short" in cut.err
    run("-", "--state", "s", "--prompt", "And this?", "--max-new-tokens", 1, stdin=b"More.")
    turns = [
        ("system", "Be brief."),
        ("user", TEXT + "\n\nIs it?"),
        ("assistant", "Yes"),
        ("user", "Sure?"),
        ("assistant", cut.out.strip()),
        ("user", "More.\n\nAnd this?"),
    ]
    messages = [{"role": role, "content": content} for role, content in turns]
    assert sum(reads, []) == tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_dict=False)


def test_sampling_is_asked_for_and_a_seed_repeats_it(run, folders):
    def sample(*options):
        return run("--prompt", "The", *fresh(folders["base"]), *SHORT, *options).out

    assert sample("--temperature", 0) == sample() == sample("--top-p", 1e-9)
    assert sample("--temperature", 1, "--seed", 1) == sample("--temperature", 1, "--seed", 1)
    assert len({sample(), sample("--top-p", 0.9, "--seed", 1), sample("--top-p", 0.9, "--seed", 2)}) == 3


def test_a_model_that_will_think_is_sampled_and_repeats_itself(run, tmp_path):
    folder = save_model(tmp_path / "model", template_of("Qwen-Qwen3-0.6B"))

    def written(*options):
        done = run("--prompt", "Which?", *fresh(folder), *SHORT, *options)
        return done.out, [line for line in done.err.splitlines() if "a second" not in line]

    assert written() == written() != written("--temperature", 0)
    assert written() != written("--seed", 1)
    assert written("--no-think") == written("--no-think", "--temperature", 0)


def test_resuming_takes_its_settings_from_the_state_and_refuses_others(run, command, folders, tmp_path):
    run("doc", *fresh(folders["base"]), "--dtype", "bfloat16", "--pin", "Be brief, and be kind.", "--state", "s")
    saved = Path("s").read_bytes()
    run("--from", "s", "--state", "branch", "--memory", "Adaptive: budget = 128", *SHORT)
    assert (read_header("branch").dtype, read_header("branch").spec) == ("bfloat16", read_header("s").spec)
    assert read_header("branch").tokens_seen > read_header("s").tokens_seen

    assert_refused(command("run", "--state", "s", "--memory", "exact"), "--memory")
    assert_refused(command("run", "--state", "s", "--dtype", "float32"), "--dtype")
    assert_refused(command("run", "--state", "s", "--trained-length", 333), "--trained-length")
    assert_refused(command("run", "--state", "s", "--pin", "Late."), "--pin")
    assert_refused(command("run", "--state", "s", "--from", "branch"), "would replace")
    assert_refused(command("run", "--state", "s", "--model", save_model(tmp_path / "other", seed=1)), "model")
    assert Path("s").read_bytes() == saved


@pytest.mark.parametrize("pin", [None, "Be brief, and be kind."])
def test_a_state_from_when_the_default_was_8_and_4_bits_resumes_with_the_same_option(run, command, folders, pin):
    stream = Stream(load_runtime(str(folders["base"])), spec=f"{SPEC},bits=8/4")
    if pin:
        stream.feed(pin, pin=True)
    stream.feed(TEXT)
    stream.save("s", notes={"memory": SPEC})  # the note leaves out what was then the default
    for memory in (SPEC, f"{SPEC},bits=8/4"):
        run("--state", "s", "--memory", memory, *SHORT)
        assert "bits=8/4" in read_header("s").spec
    assert_refused(command("run", "--state", "s", "--memory", f"{SPEC},bits=4"), "--memory")


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ([], "nothing to read"),
        (["doc", "absent"], "absent"),
        (["-"], "standard input is empty"),
        (["-", "-"], "only once"),
        (["doc", "--memory", "adaptve"], "adaptve"),
        (["doc", "--state", "no/folder/s"], "cannot save"),
        (["doc", "--state", "doc"], "doc"),
        (["doc", "--state", "."], "."),
        (["doc", "--from", "absent"], "absent"),
        (["doc", "--prompt", ""], "--prompt"),
        (["doc", "--prompt", "caf\udce9"], "--prompt"),
        (["doc", "--max-new-tokens", -1], "--max-new-tokens"),
        (["doc", "--temperature", "nan"], "--temperature"),
        (["doc", "--top-p", 2], "--top-p"),
    ],
)
def test_bad_input_is_refused_before_a_model_loads(run, command, folders, loads, arguments, cause):
    loads.append(lambda _: pytest.fail("a model was loaded"))
    assert_refused(command("run", *arguments, "--model", folders["base"]), cause)
    assert Path("doc").read_text() == TEXT


def test_the_trained_length_can_be_given(run, folders):
    run("doc", *fresh(folders["base"]), "--trained-length", 333, "--state", "s")
    run("--state", "s", *SHORT)
    assert read_header("s").trained_length == 333


def test_instructions_too_large_to_pin_are_refused_without_an_archive(run, command, folders):
    done = command("run", "doc", *fresh(folders["chat"]), "--pin", TEXT, "--state", "s", "--archive", "off")
    assert_refused(done, "pin")
    assert not Path("s").exists()


@pytest.mark.parametrize(("failure", "code"), [(KeyboardInterrupt(), 130), (OSError(errno.EPIPE, "closed"), 1)])
@pytest.mark.parametrize("forwards", [1, 8])
def test_an_interrupted_run_leaves_the_state_as_it_was(
    run, command, folders, loads, monkeypatch, failure, code, forwards
):
    run("doc", *fresh(folders["base"]), "--state", "s")
    saved, calls = Path("s").read_bytes(), iter(range(forwards))

    def fail(*_):
        if next(calls, None) is None:
            raise failure

    loads.append(lambda model: model.model.layers[1].register_forward_pre_hook(fail))
    with monkeypatch.context() as patch:  # typer wraps both streams after a closed pipe
        patch.setattr("sys.stdout", sys.stdout)
        patch.setattr("sys.stderr", sys.stderr)
        done = command("run", "doc", "--state", "s", *SHORT)
    assert (done.code, done.err) == (code, "")
    assert Path("s").read_bytes() == saved
    assert sorted(path.name for path in Path().iterdir()) == ["doc", "s"]


def test_generated_escapes_do_not_reach_a_terminal(run, folders, loads, monkeypatch):
    escape = whole(tokenizer_of(), "\x1b[2J")
    loads.append(lambda model: script(model, list(escape)))
    arguments = ("--prompt", "Hi", *fresh(folders["base"]), "--max-new-tokens", len(escape))
    assert run(*arguments).out == "\x1b[2J\n"
    monkeypatch.setattr("sys.stdout.isatty", lambda: True)
    assert run(*arguments).out == "\\x1b[2J\n"


def test_compile_gives_the_same_text_also_from_a_state(run, folders, graphs, monkeypatch, tmp_path):
    monkeypatch.setattr(os, "environ", {k: v for k, v in os.environ.items() if k != "TORCHINDUCTOR_CACHE_DIR"})
    monkeypatch.setattr("tieredkv.cli.loading.cache_folder", lambda: tmp_path)
    run("doc", "--state", "state", *fresh(folders["base"]))
    plain = run("--from", "state", *SHORT)
    assert not graphs
    compiled = run("--from", "state", *SHORT, "--compile")
    assert compiled.out == plain.out and "compiling the step" in compiled.err and len(graphs) == 1
    assert os.environ["TORCHINDUCTOR_CACHE_DIR"] == str(tmp_path / "compiled")


@pytest.mark.parametrize("second", [["run", "doc", "--state", "link"], ["chat", "--state", "s"]])
def test_a_state_that_one_command_may_save_is_refused_to_another_but_can_be_read(run, command, folders, loads, second):
    def meanwhile(_):
        loads.clear()
        assert_refused(command(*second), "in use")
        run("--from", "s", *SHORT)

    run("doc", *fresh(folders["chat"]), "--state", "s")
    Path("link").symlink_to("s")
    loads.append(meanwhile)
    run("doc", "--state", "s")
    assert not loads and command(*second).code == 0
    assert sorted(path.name for path in Path().iterdir()) == ["doc", "link", "s"]


@pytest.mark.parametrize("before", [[], ["--from", "s"]])
def test_piped_input_is_read_before_a_prompt(run, folders, before):
    run("doc", *fresh(folders["chat"]), "--state", "s")
    options = (*before, *fresh(folders["chat"]), "--prompt", "What failed?", *SHORT)
    piped, named = run(*options, stdin=b"The disk failed."), run("-", *options, stdin=b"The disk failed.")
    assert piped.out == named.out != run(*options).out == run(*options, stdin=b" \n").out


def test_piped_input_follows_the_files_only_with_a_prompt(run, folders, loads):
    reads = []
    loads.append(lambda model: reads.append(record(model)))
    run("doc", *fresh(folders["chat"]), "--prompt", "Why?", *SHORT, stdin=b"The disk failed.")
    assert TEXT[-20:] + "\n\nThe disk failed.\n\nWhy?" in tokenizer_of("bytes", TEMPLATE).decode(reads[0])
    run("doc", *fresh(folders["chat"]), "--state", "s", stdin=b"next.txt\n")
    assert sys.stdin.read() == "next.txt\n"


def test_a_redirected_file_is_read_unless_a_shell_loop_is_reading_it(folders, monkeypatch, tmp_path):
    (tmp_path / "questions").write_text("Why?\nHow?\n")
    for start, end in ((0, 10), (5, 5)):
        with (tmp_path / "questions").open() as file, pytest.raises(SystemExit, match="0"):
            os.lseek(file.fileno(), start, os.SEEK_SET)
            monkeypatch.setattr("sys.stdin", file)
            try:
                main(["run", *map(str, (*fresh(folders["chat"]), *SHORT)), "--prompt", "Why?"])
            finally:
                assert os.lseek(file.fileno(), 0, os.SEEK_CUR) == end


def test_a_slow_pipe_is_waited_for_and_the_wait_is_explained(monkeypatch):
    ours, theirs = os.pipe()

    def write_once_told(message):
        os.write(theirs, message.encode())
        os.close(theirs)

    monkeypatch.setattr(inputs, "_PATIENCE", 0.01)
    monkeypatch.setattr(inputs, "tell", write_once_told)
    with os.fdopen(ours) as pipe:
        monkeypatch.setattr("sys.stdin", pipe)
        (document,) = inputs.piped_input(raw=False, encoding=None).documents
        assert "waiting for standard input" in next(document.parts()).text


def test_redirected_text_is_utf8_whatever_the_code_page(folders, loads, monkeypatch):
    answer, reads = whole(tokenizer_of("bytes", TEMPLATE), "東京"), []
    loads += [lambda model: reads.append(record(model)), lambda model: script(model, list(answer))]
    files = {"stdin": io.BytesIO("\ufeff/Я\r\nПривет\r\n".encode()), "stdout": io.BytesIO(), "stderr": io.BytesIO()}
    for name, file in files.items():
        monkeypatch.setattr(sys, name, io.TextIOWrapper(file, "cp1252", newline="\n"))
    with pytest.raises(SystemExit, match="0"):
        main(["chat", "--model", str(folders["chat"]), "--memory", "sink:4,252", "--max-new-tokens", str(len(answer))])
    assert files["stdout"].getvalue().decode() == "東京\n" and "no command /Я:" in files["stderr"].getvalue().decode()
    assert "Привет<|im_end|>" in tokenizer_of("bytes", TEMPLATE).decode(reads[0])
