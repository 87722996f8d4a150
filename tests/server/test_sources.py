"""Answers that draw on served documents, and what each protocol's reply says of their sources."""

import json

import ollama
import openai
import pytest
from anthropic.types import Message, RawMessageStreamEvent
from openai.types.chat import ChatCompletion
from openai.types.responses import ResponseStreamEvent

from tests.server.harness import anthropic_client, cached, conforming, in_thread, say, sent_events, text_of
from tests.server.test_archive import FACT, FILLER, HISTORY, QUESTION, shown
from tests.server.test_thinking import QWEN3, serving
from tests.stream.vocabularies import PROSE
from tieredkv.archive.archive import Archive
from tieredkv.archive.index import Part
from tieredkv.server import search
from tieredkv.server.job import End

ASKED, PLACE = {"role": "user", "content": QUESTION}, "depots.pdf, page 3"
EXTRA = ["sources", "supported", "cited", "memory"]
THANKS = {"role": "user", "content": "Thanks"}


def depots():
    archive = Archive()
    archive.add(FACT, "depots.pdf", 3, skimmed=True)
    archive.add("Otters hold hands while they sleep.", "otters.md", skimmed=True)
    archive.close()
    return archive


@pytest.fixture(scope="module")
def server():
    """With no archive for its conversations."""
    documents = depots()
    with in_thread(documents=lambda: documents) as running:
        yield running


def chunks_of(server, **fields):
    body = {"messages": [ASKED], "stream": True, "max_tokens": 99} | fields
    frames = server.http.post("/v1/chat/completions", json=body).text.split("\n\n")[:-2]
    return [json.loads(frame.removeprefix("data: ")) for frame in frames]


def test_a_chat_cites_a_document_from_its_first_message_on(server):
    say(server, FACT)
    reply = server.chat(QUESTION, max_tokens=99)
    conforming(ChatCompletion, reply.to_dict(), EXTRA)
    where = {"place": PLACE, "source": "depots.pdf", "page": 3, "line": 1, "turn": None, "speaker": "", "start": 0}
    assert (reply.sources[0], reply.supported, reply.cited) == (where | {"text": FACT}, True, [0])
    message = reply.choices[0].message
    (link,) = (each.url_citation for each in message.annotations)
    assert (link.title, link.start_index, link.end_index) == (PLACE, 0, len(FACT)) and link.url.startswith("urn:")
    assert cached(server.chat(ASKED, message.to_dict(), THANKS)) >= reply.usage.total_tokens - 1

    say(server, FACT)
    with server.client.chat.completions.stream(model="tiny", messages=[ASKED], max_tokens=99) as events:
        assert events.get_final_completion().choices[0].message.annotations == message.annotations
    say(server, FACT)
    first, *between, last = chunks_of(server)
    assert first["sources"] == reply.sources and not any(name in chunk for chunk in between for name in EXTRA)
    assert (last["supported"], last["cited"], last["memory"]) == (True, [0], reply.memory)
    assert last["choices"][0]["finish_reason"] == "stop"


def test_a_response_cites_a_file(server):
    say(server, FACT)
    first = server.client.responses.create(model="tiny", input=QUESTION)
    (citation,) = first.output[0].content[0].annotations
    assert (citation.type, citation.filename, citation.index) == ("file_citation", "depots.pdf", len(FACT))
    assert (first.sources[0]["place"], first.supported, first.cited) == (PLACE, True, [0])
    history = [ASKED, *(item.to_dict() for item in first.output), THANKS]
    second = server.client.responses.create(model="tiny", input=history, max_output_tokens=1)
    assert second.usage.input_tokens_details.cached_tokens >= first.usage.total_tokens - 1

    say(server, FACT)
    with server.client.responses.stream(model="tiny", input=QUESTION) as stream:
        final = stream.get_final_response()
    assert final.output[0].content[0].annotations == [citation] and final.supported
    say(server, FACT)
    events = sent_events(server.http.post("/v1/responses", json={"input": QUESTION, "stream": True}))
    added, done = (conforming(ResponseStreamEvent, event) for event in events[-5:-3])
    assert added.annotation.to_dict() == citation.to_dict() and done.type == "response.output_text.done"


def test_a_message_cites_a_search_result_that_is_none_of_the_clients(server):
    client, options = anthropic_client(server), {"model": "tiny", "max_tokens": 99}
    own = {"type": "search_result", "source": "a", "title": "A", "content": [{"type": "text", "text": "Hi."}]}
    messages = [{"role": "user", "content": [own]}, {"role": "assistant", "content": "Yes."}, ASKED]
    say(server, FACT)
    first = client.messages.create(messages=messages, **options)
    (citation,) = conforming(Message, first.to_dict(), EXTRA).content[0].citations
    assert (citation.source, citation.title, citation.cited_text) == ("depots.pdf", PLACE, FACT)
    assert (citation.search_result_index, first.supported, first.cited) == (1, True, [0])
    history = [*messages, {"role": "assistant", "content": first.content}, THANKS]
    second, usage = client.messages.create(messages=history, **options | {"max_tokens": 1}), first.usage
    read = usage.input_tokens + usage.cache_read_input_tokens + usage.output_tokens
    assert second.usage.cache_read_input_tokens >= read - 1

    say(server, FACT)
    with client.messages.stream(messages=messages, **options) as stream:
        assert stream.get_final_message().content[0].citations == first.content[0].citations
    say(server, FACT)
    events = sent_events(server.http.post("/v1/messages", json=options | {"messages": messages, "stream": True}))
    *_, last, _ = (conforming(RawMessageStreamEvent, event, EXTRA) for event in events)
    assert (last.supported, last.cited) == (True, [0])


@pytest.mark.parametrize(("route", "fields"), [("chat", {"messages": [ASKED]}), ("generate", {"prompt": QUESTION})])
@pytest.mark.parametrize("stream", [False, True])
def test_ollamas_last_line_has_the_sources(server, route, fields, stream):
    bodies = []  # the client's own types drop every extra field
    hooks = {"response": [lambda reply: bodies.append(reply.read())]}
    say(server, FACT)
    reply = getattr(ollama.Client(server.url, event_hooks=hooks, trust_env=False), route)(
        "tiny", stream=stream, **fields
    )
    assert (list(reply)[-1] if stream else reply).done
    last = json.loads(bodies[0].splitlines()[-1])
    assert (last["sources"][0]["place"], last["supported"], last["cited"]) == (PLACE, True, [0])


@pytest.mark.parametrize("stream", [False, True])
def test_ollamas_own_message_names_the_cited_places_and_can_be_sent_back(server, stream):
    client = ollama.Client(server.url, trust_env=False)

    def ask(answer):
        say(server, answer)
        reply = client.chat("tiny", [ASKED], stream=stream)
        return list(reply)[-1] if stream else reply

    assert ask("Bananas.").message.tool_name is None
    first = ask(FACT)
    assert first.message.tool_name == PLACE and first.message.content == ("" if stream else FACT)
    history = [ASKED, first.message.model_copy(update={"content": FACT}), THANKS]
    second = client.chat("tiny", history, options={"num_predict": 1})
    assert second.prompt_eval_count == server.chat(QUESTION, FACT, "Thanks").usage.prompt_tokens


def test_a_remark_calls_for_no_source(server):
    reply = server.chat("My parrot is called Quetzal.")
    assert (reply.sources, reply.supported, reply.cited) == ([], False, None)


def test_a_follow_up_has_the_subject_of_the_question_before():
    documents, opened = Archive(), {"Zanzibar": 1987, "Mombasa": 2004}
    for town, year in opened.items():
        documents.add(f"Amina founded the {town} depot in {year}.", f"{year}.md", skimmed=True)
    documents.close()
    with in_thread(documents=lambda: documents) as server:
        for town, year in opened.items():
            say(server, f"In {year}.")
            reply = server.chat(f"Who founded the {town} depot?", "Amina.", "And when was that?", max_tokens=99)
            assert reply.sources[0]["source"] == f"{year}.md" and reply.cited == [0]


def test_the_allowance_bounds_the_passages():
    documents, counts = Archive(), []
    for number in range(30):
        documents.add(f"The depot has a crane of {number} tons.", f"{number}.md", skimmed=True)
    documents.close()
    for tokens in (1, 150, 900):
        with in_thread(documents=lambda: documents, passage_tokens=tokens) as server:
            texts = [each["text"] for each in server.chat("Which crane does the depot have?", max_tokens=1).sources]
            assert sum(len(server.tokenizer.encode(text)) for text in texts[1:]) <= tokens
            counts.append(len(texts))
    assert 1 == counts[0] < counts[1] < counts[2]


def test_a_long_served_file_is_read_through_only_for_a_request_that_names_it(monkeypatch):
    documents, text = Archive(), PROSE[:3000].strip()
    documents.add(text, "docs/user_guide.txt", skimmed=True)
    documents.close()
    with in_thread(documents=lambda: documents) as server:
        assert text in shown(server, "Summarise this.")[1]
        monkeypatch.setattr(search, "MOST_READ_UNASKED", 2000)
        with pytest.raises(openai.BadRequestError, match="Summarise docs/user_guide.txt"):
            server.chat("Summarise this.")
        for request in ("Summarise docs/user_guide.txt", "Summarise the user guide."):
            assert text in shown(server, request)[1]
        monkeypatch.setattr(search, "MOST_READ", 2000)
        monkeypatch.delattr(search.whole, "unread")
        with pytest.raises(openai.BadRequestError, match="too long to read through"):
            server.chat("Summarise docs/user_guide.txt")


@pytest.mark.parametrize("path", ["/v1/chat/completions", "/v1/responses", "/v1/messages", "/api/chat"])
def test_an_answer_that_does_not_rest_on_its_passages_cites_nothing(server, path):
    say(server, "Bananas.")
    fields = {"input": QUESTION} if path == "/v1/responses" else {"messages": [ASKED], "max_tokens": 99}
    reply = server.http.post(path, json={"model": "tiny", "stream": False} | fields)
    assert reply.json()["sources"] and (reply.json()["supported"], reply.json()["cited"]) == (False, [])
    assert "citation" not in reply.text


def test_thoughts_do_not_support_an_answer():
    documents = depots()
    with serving(QWEN3, documents=lambda: documents) as server:
        say(server, f"<think>{FACT}</think>Bananas.")
        reply = server.chat(QUESTION, max_tokens=99)
    assert reply.choices[0].message.reasoning_content == FACT and reply.sources and not reply.supported


def test_each_choice_has_its_own_support(server, monkeypatch):
    def submit(jobs):
        jobs[1].send(End("stop", 1, 0, 1, cited=(0,)))
        jobs[0].send(End("stop", 1, 0, 1))

    monkeypatch.setattr(server.runner, "submit", submit)
    reply = server.chat(QUESTION, n=2)
    assert [(each.cited, bool(each.message.annotations)) for each in reply.choices] == [([], False), ([0], True)]
    assert not reply.supported and [chunk["supported"] for chunk in chunks_of(server, n=2)[2:]] == [True, False]


def test_the_documents_are_searched_as_they_are_now_and_beside_the_history():
    served = [Archive()]
    with in_thread(archive="1MiB", documents=lambda: served[-1]) as server:
        assert server.chat(QUESTION).sources == [] and not server.service.archives._kept
        served.append(depots())
        assert FACT in shown(server, QUESTION)[1]
        history = ["My parrot is called Quetzal.", "Yes.", *FILLER]
        assert server.chat(*history, QUESTION).sources[0]["place"] == PLACE
        say(server, "Your parrot is called Quetzal.")
        reply = server.chat(*history, "What is my parrot called?", max_tokens=99)
    assert reply.sources[0]["turn"] == 1 and reply.supported and not reply.choices[0].message.annotations


@pytest.mark.parametrize("archive", [None, "1MiB"])
def test_nothing_of_a_conversation_enters_the_documents(archive):
    documents = depots()
    before = list(documents.index.entries())
    with in_thread(archive=archive, documents=lambda: documents) as server:
        server.chat(f"{PROSE[:3000]}\n\n{QUESTION}")
        server.chat(*HISTORY, QUESTION)
    assert [entry for part in documents.index.parts for entry in Part.whole(part.segment).entries()] == before


def test_a_chat_says_how_the_memory_holds_it():
    with in_thread(spec="sink:4,252", archive="1MiB") as server:
        short = server.chat({"role": "system", "content": "Be brief."}, "Hello")
        long = server.chat(*HISTORY, QUESTION)
        nbytes = server.store.pinned(long.memory["pinned"]).memory.row_bytes
        opening = len(server.tokenizer.encode("<|im_start|>system\nBe brief.<|im_end|>\n<|im_start|>user\n"))
    tokens = short.usage.total_tokens
    counts = {"tokens": tokens, "pinned": opening, "exact": tokens - opening, "folded": 0, "archived": 0}
    assert counts.items() < short.memory.items() and not hasattr(short, "supported") and text_of(short)
    memory = long.memory
    assert memory["tokens"] == long.usage.total_tokens == memory["pinned"] + memory["exact"] + memory["folded"]
    assert 200 < memory["exact"] <= 256 and memory["bytes"] == nbytes and memory["archived"] >= len(HISTORY)
