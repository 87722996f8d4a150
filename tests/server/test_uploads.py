"""Files in a message."""

import base64
import gzip
import json

import pytest
from anthropic.types import Message

from tests.documents.files import docx, paragraph, pdf
from tests.server.harness import anthropic_client, cached, conforming, in_thread, say
from tests.server.test_archive import CALLED, FACT, QUESTION, shown
from tests.server.test_sources import EXTRA, depots
from tests.stream.vocabularies import PROSE
from tieredkv.archive.archive import Archive
from tieredkv.server import search, uploads
from tieredkv.server.schema import ChatRequest
from tieredkv.session.retrieval import Retrieval, heading

CHAT, RESPONSES, MESSAGES = PATHS = "/v1/chat/completions", "/v1/responses", "/v1/messages"
LONG = f"{PROSE[:2000]}\n\n{FACT}\n\n{PROSE[2000:4000]}"
REPORT = pdf("Otters hold hands.", "Owls fly at night.", FACT)
YES = {"role": "assistant", "content": "Yes."}


@pytest.fixture(scope="module")
def server():
    with in_thread(archive="1MiB") as running:
        yield running


def file(content, name="report.pdf", path=CHAT):
    data = base64.b64encode(content.encode() if isinstance(content, str) else content).decode()
    if path == MESSAGES:
        source = {"type": "base64", "media_type": "application/pdf", "data": data}
        return {"type": "document", "title": name, "source": source}
    fields = {"filename": name, "file_data": f"data:application/octet-stream;base64,{data}"}
    return {"type": "file", "file": fields} if path == CHAT else {"type": "input_file"} | fields


def user(*parts):
    return {"role": "user", "content": [{"type": "text", "text": x} if isinstance(x, str) else x for x in parts]}


def post(server, path, *messages, **fields):
    given = (
        {"input": messages, "max_output_tokens": 1} if path == RESPONSES else {"messages": messages, "max_tokens": 1}
    )
    return server.http.post(path, json={"model": "tiny"} | given | fields)


def places(reply):
    return [source["place"] for source in reply.json().get("sources", [])]


def refusal(reply):
    assert reply.status_code == 400
    return reply.json()["error"]["message"]


@pytest.mark.parametrize("path", PATHS)
def test_a_file_is_a_source_in_its_own_conversation_alone(server, path):
    report = file(REPORT, path=path)
    assert places(post(server, path, user(report, QUESTION)))[0] == "report.pdf, page 3"
    assert places(post(server, path, user(report), YES, user(QUESTION)))[0] == "report.pdf, page 3"
    assert places(post(server, path, user(QUESTION), user(report)))[0] == "report.pdf, page 3"
    assert "4417" not in post(server, path, user(QUESTION)).text
    other = post(server, path, user(file(pdf(FACT.replace("4417", "9000")), path=path), QUESTION))
    assert places(other)[0] == "report.pdf, page 1" and "4417" not in json.dumps(other.json()["sources"])


@pytest.mark.parametrize("path", PATHS)
def test_a_file_in_a_tools_result_is_searched(server, path):
    parts = [file(LONG, "depots.txt", path)]
    steps = {
        CHAT: [CALLED, {"role": "tool", "tool_call_id": "a", "content": parts}],
        RESPONSES: [
            {"type": "function_call", "call_id": "a", "name": "f", "arguments": "{}"},
            {"type": "function_call_output", "call_id": "a", "output": parts},
        ],
        MESSAGES: [
            {"role": "assistant", "content": [{"type": "tool_use", "id": "a", "name": "f", "input": {}}]},
            user({"type": "tool_result", "tool_use_id": "a", "content": parts}),
        ],
    }[path]
    assert places(post(server, path, user(QUESTION), *steps))[0].startswith("depots.txt, line")
    steps = json.loads(json.dumps(steps).replace(json.dumps(parts), '"Here it is."'))
    assert places(post(server, path, user(QUESTION), *steps, user(*parts)))[0].startswith("depots.txt, line")


def test_a_file_that_fits_is_in_the_prompt_and_a_longer_one_is_only_named():
    with in_thread() as server:  # which has no archive for histories
        _, text = shown(server, user("Before", file(PROSE[:700], "a.txt"), "After", file(PROSE[700:1400], "b.txt")))
        pieces = ["Before", heading("a.txt") + PROSE[:700].rstrip(), "After", "b.txt"]  # the two do not fit together
        assert sorted(pieces, key=text.index) == pieces and PROSE[700:1400] not in text
        reply, text = shown(server, user(file(LONG, "long.txt"), QUESTION))
        assert "long.txt" in text and FACT in text and reply.usage.prompt_tokens < 200
        count = post(server, f"{MESSAGES}/count_tokens", user(file(LONG, "long.txt", MESSAGES), QUESTION))
        assert count.json()["input_tokens"] == reply.usage.prompt_tokens


@pytest.mark.parametrize("content", [REPORT, LONG.encode()])
@pytest.mark.parametrize("order", [1, -1])
def test_a_later_turn_finds_its_state_and_reads_no_file_again(server, monkeypatch, content, order):
    asked = user(*[file(content, "later"), QUESTION][::order])
    say(server, FACT)
    first = server.chat(asked, max_tokens=99)
    monkeypatch.setattr(uploads, "Document", None)
    monkeypatch.setattr(Archive, "add", None)
    second = server.chat(asked, first.choices[0].message.to_dict(), {"role": "user", "content": "Thanks"})
    assert first.supported and cached(second) == first.usage.total_tokens - 1


def test_the_users_words_are_the_question_and_all_that_is_shown_reaches_the_model(server, monkeypatch):
    questions = []

    def whole(question, *_, **__):
        questions.append(question.message)
        return Retrieval([], f"{LONG}\n\n{question.message}")

    monkeypatch.setattr(search, "retrieve", whole)
    small = file("Who are you?", "a.txt")
    for parts in [small, "Summarise this."], ["Summarise this.", small]:
        _, text = shown(server, user(*parts))
        assert text.endswith(f"Who are you?\n\n{LONG}\n\nSummarise this.<|im_end|>\n<|im_start|>assistant\n")
    assert questions == 2 * ["Summarise this."]


def test_a_summary_reads_the_new_file_through_on_a_fork_that_is_accounted_for(monkeypatch):
    monkeypatch.setattr(search, "MOST_READ_UNASKED", 0)
    old = PROSE[5000:8000].strip()
    messages = [user(file(old, "old.txt")), YES, user(file(LONG, "new.txt"), "Summarise this.")]
    with in_thread() as server:
        reply, text = shown(server, *messages)
        assert LONG.strip() in text and old[:200] not in text and reply.memory["tokens"] < 400
        assert old in shown(server, *messages[:2], user(file(LONG, "new.txt"), "Summarise the files."))[1]
        (job,) = server.service.chat(ChatRequest.of({"messages": messages, "max_tokens": 1}))
        assert job.nbytes >= 2 * server.store.pinned(job.prompt.pins).memory.row_bytes


def test_a_summary_of_more_than_a_model_can_take_is_refused():
    with in_thread(model_type="gpt2", max_position_embeddings=512, spec="exact") as server:
        assert "too long for this model" in refusal(post(server, CHAT, user(file(LONG, "a.txt"), "Summarise this.")))


@pytest.mark.parametrize(
    ("name", "data"),
    [
        ("a.docx", base64.encodebytes(docx(paragraph(FACT))).decode()),
        ("a.txt.gz", base64.b64encode(gzip.compress(FACT.encode())).decode()),
        ("a.html", "data:text/html,<p>" + FACT.replace(" ", "%20")),
        ("-", base64.b64encode(FACT.encode("utf-16")).decode()),
    ],
)
def test_formats_and_encodings(server, name, data):
    (source,) = server.chat(user({"type": "file", "file": {"filename": name, "file_data": data}}, QUESTION)).sources
    assert (source["source"], source["text"].strip()) == (name, FACT)


def test_a_name_is_only_a_label(server, tmp_path):
    (secret := tmp_path / "secret.txt").write_text(FACT.replace("4417", "9000"))
    names = {str(secret): str(secret), "conversation": "conversation (2)", "": "document", "a\0\nb": "a  b"}
    for given, name in (names | {"x" * 5000: "x" * 255}).items():
        (source,) = server.chat(user(file(FACT, given), QUESTION)).sources
        assert (source["source"], source["text"]) == (name, FACT)
    reply = server.chat(user(file("Owls fly.", "a"), file(FACT, "a"), file(FACT, "a"), QUESTION))
    assert [source["source"] for source in reply.sources if FACT in source["text"]] == ["a (2)"]


def test_a_file_is_told_apart_from_a_served_one_of_its_name():
    documents = depots()
    with in_thread(documents=lambda: documents) as server:
        sources = server.chat(user(file(pdf(FACT.replace("4417", "9000")), "depots.pdf"), QUESTION)).sources
    assert {each["source"]: "9000" in each["text"] for each in sources} == {"depots.pdf": False, "depots.pdf (2)": True}


@pytest.mark.parametrize(
    ("path", "part", "cause"),
    [
        *((path, file(REPORT[:200], path=path), "report.pdf is broken") for path in PATHS),
        (CHAT, file(b"", "a.txt"), "a.txt is empty"),
        (CHAT, file(b"\x89PNG\r\n\x1a\n\0\0\0\rIHDR" * 9, "a.png"), "a.png is a picture"),
        (CHAT, {"type": "file", "file": {"filename": "a", "file_data": "é!"}}, "a is neither valid base64"),
        (CHAT, {"type": "file", "file": {"file_id": "file-1"}}, "has no file_id"),
        (CHAT, {"type": "file", "file": {"file_data": "https://example.invalid/a"}}, "fetches no URL"),
        (RESPONSES, {"type": "input_file", "file_url": "https://example.invalid/a"}, "fetches no URL"),
        (MESSAGES, {"type": "document", "source": {"type": "url", "url": "https://example.invalid/a"}}, "fetched"),
        (MESSAGES, {"type": "document", "source": {"type": "file", "file_id": "a"}}, "base64, text or content"),
    ],
)
def test_a_file_that_cannot_be_read_is_refused_and_the_conversation_can_go_on(server, monkeypatch, path, part, cause):
    assert cause in refusal(post(server, path, user(part, QUESTION)))
    monkeypatch.setattr(uploads, "Document", None)
    for later in [YES, user("Hello")], [user("Hello")]:
        assert post(server, path, user(part, QUESTION), *later).status_code == 200


def test_the_limits_are_for_a_whole_conversation(server, monkeypatch):
    monkeypatch.setattr(uploads, "MOST_CHARACTERS", 6000)
    history = [user(file(LONG, "a")), YES]
    assert "b is too long" in refusal(post(server, CHAT, *history, user(file(LONG, "b"))))
    assert "at most 500 files" in refusal(post(server, CHAT, *history, user(*500 * [file("a", "a")])))


def test_the_least_recently_used_file_is_dropped(monkeypatch):
    monkeypatch.setattr(uploads, "KEPT_BYTES", 2.5 * uploads.Upload("a", FACT).nbytes)
    with in_thread() as server:
        for name in "abac":
            server.chat(user(file(FACT, name)), max_tokens=1)
        assert [key.name for key in server.service.uploads._kept] == ["a", "c"]
        assert server.chat(user(file(FACT, "b"), QUESTION)).sources


def test_a_response_keeps_its_file_until_it_is_deleted():
    with in_thread(archive="1MiB") as server:
        kept, responses = server.service.uploads._kept, server.client.responses
        server.chat(user(file("Owls fly.", "other.txt")))
        first = post(server, RESPONSES, user(file(LONG, "a.txt", RESPONSES))).json()["id"]
        responses.input_tokens.count(model="tiny", input=QUESTION, previous_response_id=first)
        second = post(server, RESPONSES, user(QUESTION), previous_response_id=first)
        assert places(second)[0].startswith("a.txt")
        responses.delete(first)
        assert len(kept) == 2
        responses.delete(second.json()["id"])
        assert [key.name for key in kept] == ["other.txt"]


def test_anthropics_citations_point_into_the_document_that_was_sent(server):
    def citation(source):
        unread = {"type": "document", "source": {"type": "file", "file_id": "a"}}
        other = {"type": "document", "title": "a.pdf", "source": {"type": "text", "data": "Owls\0 fly."}}
        document = {"type": "document", "title": "a.pdf", "source": source, "citations": {"enabled": True}}
        say(server, FACT)
        messages = [user(unread, other), YES, user(document, QUESTION)]
        reply = anthropic_client(server).messages.create(model="tiny", max_tokens=99, messages=messages)
        found = conforming(Message, reply.to_dict(), EXTRA).content[0].citations[0]
        assert (found.document_index, found.document_title) == (2, "a.pdf") and FACT in found.cited_text
        return found

    found = citation(file(REPORT, path=MESSAGES)["source"])
    assert (found.start_page_number, found.end_page_number) == (3, 4)
    text = "日本 🦦\r\n" + LONG.replace("\n", "\r\n")
    found = citation({"type": "text", "media_type": "text/plain", "data": text})
    assert text[found.start_char_index : found.end_char_index] == found.cited_text != text
    texts = [PROSE[:2000], "", f"\n{FACT}\n", PROSE[2000:4000], PROSE[4000:6000]]
    found = citation({"type": "content", "content": [{"type": "text", "text": each} for each in texts]})
    assert "".join(texts[found.start_block_index : found.end_block_index]) == found.cited_text != "".join(texts)
