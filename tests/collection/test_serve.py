"""The official clients, against `tieredkv serve --documents` as a user starts it."""

import anthropic
import ollama

from tests.documents.files import pdf
from tests.server.harness import process, until
from tests.server.test_uploads import file, user
from tests.stream.vocabularies import TEMPLATE, save_model

FACT, QUESTION = "The ferry to Zanzibar leaves from pier 47.", "From which pier does the ferry to Zanzibar leave?"


def test_each_official_client_gets_a_source_from_a_served_folder(tmp_path, monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    for name in ("ANTHROPIC_API_KEY", "ANTHROPIC_AUTH_TOKEN", "OLLAMA_API_KEY"):
        monkeypatch.delenv(name, raising=False)
    (docs := tmp_path / "docs").mkdir()
    (docs / "ferry.md").write_text(FACT)
    (docs / "draft.md").write_text(FACT.replace("47", "12"))
    options = "--documents", docs, "--exclude", "draft.*", "--state-dir", tmp_path / "states"
    with process(save_model(tmp_path / "model", TEMPLATE), *options, script=tmp_path / "script") as server:
        request = {"model": server.name, "messages": [{"role": "user", "content": QUESTION}]}

        server.say(FACT)
        reply = server.chat(QUESTION, max_tokens=80)
        assert [source["place"] for source in reply.sources] == ["docs/ferry.md, line 1"] and reply.supported

        server.say(FACT)
        response = server.client.responses.create(model=server.name, input=QUESTION)
        assert [each.filename for each in response.output[-1].content[0].annotations] == ["docs/ferry.md"]

        server.say(FACT)
        message = anthropic.Anthropic(base_url=server.url, api_key="none").messages.create(max_tokens=80, **request)
        assert [(each.source, each.cited_text) for each in message.content[-1].citations] == [("docs/ferry.md", FACT)]

        server.say(FACT)
        answer = ollama.Client(server.url).chat(**request).message
        assert (answer.content, answer.tool_name) == (FACT, "docs/ferry.md, line 1")

        # A PDF of an ordinary size, most of which is no text.
        content = pdf("The vault opens with 90210.").replace(b"%%EOF", b"%%EOF\n" + b"%" + bytes(12 << 20) + b"\n", 1)
        reply = server.chat(user(file(content), "What does the vault open with?"), max_tokens=1)
        assert reply.sources[0]["place"] == "report.pdf, page 1"

        (docs / "ferry.md").rename(docs / "boats.md")
        until(lambda: [each["source"] for each in server.chat(QUESTION, max_tokens=1).sources] == ["docs/boats.md"])
    assert list((tmp_path / "states/documents").glob("*.index"))
