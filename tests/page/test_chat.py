"""The page against the real application, whose tiny model is scripted."""

import json
import re
import threading
from contextlib import contextmanager

import pytest
from playwright.sync_api import expect

from tests.page.browser import SECONDS
from tests.server.harness import emit, in_thread, say, until
from tests.stream.vocabularies import PROSE
from tieredkv.errors import InputError

QUESTION, ANSWER = "What is the gate code of the Zanzibar depot?", "The gate code of the Zanzibar depot is 4417."
VAULT, ABOUT_VAULT = "The password of the Reykjavik vault is 90210.", "What is the password of the Reykjavik vault?"


def wait_until_idle(server):
    until(lambda: not server.runner.running and not server.runner.waiting, SECONDS)


def script(server, text):
    wait_until_idle(server)  # or an earlier request would take the text
    say(server, text)


def ask(tab, server, question, answer, shown=None):
    """Gives the messages that the page sent."""
    script(server, answer)
    with tab.page.expect_request("**/v1/chat/completions") as sent:
        tab.send(question)
    tab.answered(shown or answer)
    return sent.value.post_data_json["messages"]


@contextmanager
def held(server, start, rest):
    """The model writes `start`, and waits for the end of the block before it writes the rest.

    It gives a function that returns when the model has got that far.
    """
    script(server, start + rest)
    left, gate, usual = len(server.tokenizer.encode(start)), threading.Event(), server.runtime.step

    def step(rows, logits=True):
        nonlocal left
        if logits and (left := left - 1) < 0:
            gate.wait()
        return usual(rows, logits)

    server.runtime.step, server.service.drafts = step, False  # so that a step is one token
    try:
        yield lambda: until(lambda: left < 0, SECONDS)
    finally:
        server.runtime.step, server.service.drafts = usual, True
        gate.set()


def contents(messages):
    return [message["content"] for message in messages]


def test_an_answer_streams_in_as_markdown_and_its_thoughts_fold_away(tab, server):
    assert not tab.page.evaluate("isSecureContext")
    with held(server, "<think>\nA list fits.\n</think>\n\n## Plan\n\n1. **Pack** the bags", "\n2. Leave"):
        tab.send("Make a plan")
        expect(tab.answers.locator("ol strong")).to_have_text("Pack")
        expect(tab.answers.get_by_role("heading")).to_have_text("Plan")
        expect(tab.button("Stop")).to_be_visible()
        expect(tab.answers).not_to_contain_text("Leave")
    tab.answered("Leave")
    expect(tab.answers.locator("li")).to_have_text(["Pack the bags", "Leave"])
    expect(tab.page.get_by_role("status")).to_contain_text("Pack the bags")
    expect(tab.page.get_by_text("A list fits.")).to_be_hidden()
    tab.page.get_by_text("Thoughts").click()
    expect(tab.page.get_by_text("A list fits.")).to_be_visible()


def test_a_source_opens_to_its_text_and_an_unsupported_answer_cites_none(tab, server):
    ask(tab, server, QUESTION, ANSWER)
    sources = tab.page.get_by_role("group", name="Sources")
    expect(sources.locator("summary")).to_have_text([re.compile("^depots.md")])
    expect(sources.locator("blockquote")).to_be_hidden()
    sources.locator("summary").click()
    expect(sources.locator("blockquote")).to_be_visible()
    expect(sources.locator("blockquote")).to_have_text(ANSWER)
    expect(tab.turns).not_to_contain_text("No source.")
    tab.button("Copy the answer").click()
    tab.box.press("ControlOrMeta+v")
    expect(tab.box).to_have_value(ANSWER)

    ask(tab, server, "When does the ferry to Mombasa leave?", "Penguins enjoy marmalade.")
    expect(tab.turns.last).to_contain_text("No source.")
    expect(sources).to_have_count(1)
    expect(tab.turns.last.get_by_text("ferries.md")).to_be_hidden()

    ask(tab, server, "My parrot is called Quetzal.", "A fine name.")
    expect(tab.turns.last).not_to_contain_text("No source.")


def test_a_stop_ends_the_request_and_keeps_what_was_written(tab, server):
    with held(server, "Once upon a time", " there was a long story.") as wait_for_model:
        tab.send("Tell a story")
        wait_for_model()
        expect(tab.answers).to_contain_text("Once upon")
        tab.button("Stop").click()
        expect(tab.turns).to_contain_text("Stopped.")
        (row,) = server.runner.running
        until(lambda: row.job.is_over, SECONDS)
    expect(tab.box).to_be_focused()
    sent = contents(ask(tab, server, "Go on", "The end."))
    assert sent[::2] == ["Tell a story", "Go on"] and "Once upon a time".startswith(sent[1]) and sent[1]


def test_a_stop_before_the_first_token_gives_the_message_back(tab, server):
    with held(server, "", "Too late.") as wait_for_model:
        tab.send("A slip")
        wait_for_model()
        tab.box.press("Escape")
        expect(tab.box).to_have_value("A slip")
    expect(tab.turns).to_have_count(0)
    expect(tab.listed).to_have_count(0)


def test_a_dropped_file_is_a_source_after_a_reload_and_in_its_own_conversation_alone(tab, server):
    tab.drop("vault é.txt", f"{VAULT}\n\n{PROSE[:3000]}".encode())
    ask(tab, server, "Here is a file.", "Thank you.")
    tab.box.fill("half a sentence")
    tab.page.reload()
    expect(tab.box).to_have_value("half a sentence")
    expect(tab.turns).to_contain_text(["vault é.txt"])
    ask(tab, server, ABOUT_VAULT, VAULT)
    expect(tab.turns.last.locator(".sources summary").first).to_contain_text("vault é.txt")

    tab.page.get_by_role("link", name="New conversation").click()
    expect(tab.turns).to_have_count(0)
    assert contents(ask(tab, server, ABOUT_VAULT, VAULT)) == [ABOUT_VAULT]
    expect(tab.turns).not_to_contain_text("vault é.txt")


def test_a_refused_file_loses_no_text_and_leaves_the_conversation_usable(tab, server):
    ask(tab, server, "Hello", "Good day.")
    tab.drop("huge.txt", b"a" * (3 << 20) + b"a")
    expect(tab.notice).to_contain_text("huge.txt was not attached: this server takes 3 MiB")
    files = {"good.txt": VAULT.encode(), "broken.pdf": b"%PDF-1.7\n\0\1\2"}
    with tab.page.expect_file_chooser() as chooser:
        tab.button("Attach a file").click()
    chooser.value.set_files([{"name": name, "mimeType": "", "buffer": data} for name, data in files.items()])
    tab.send("What is in these?")
    expect(tab.notice).to_contain_text("broken.pdf")
    expect(tab.box).to_have_value("What is in these?")
    expect(tab.turns).to_have_count(1)
    tab.button("Remove broken.pdf").click()
    *history, last = contents(ask(tab, server, "What is in this?", "A password."))
    assert history == ["Hello", "Good day."] and [part["file"]["filename"] for part in last[:-1]] == ["good.txt"]


def test_a_file_of_megabytes_is_kept_whole(tab, server):
    tab.page.route("**/v1/chat/completions", lambda route: None)  # never answered, so the model need not read it
    tab.drop("large.txt", b"a b\n" * 700_000)
    with tab.page.expect_request("**/v1/chat/completions") as first:
        tab.send("Read this")
    tab.page.reload()
    expect(tab.turns).to_contain_text("This has no answer")
    with tab.page.expect_request("**/v1/chat/completions") as second:
        tab.button("Try again").click()
    assert second.value.post_data == first.value.post_data and len(first.value.post_data) > 3_700_000


def test_a_reload_keeps_an_answer_as_far_as_it_had_come(tab, visit, server):
    with held(server, "Once upon a time", " there was a long story."):
        tab.send("Tell a story")
        expect(tab.answers).to_contain_text("Once upon")
        expect(visit(tab.page.evaluate("location.href")).answers).to_contain_text("Once upon")  # so it is stored
        tab.page.reload()
    tab.answered("Once upon")
    expect(tab.turns).to_contain_text(re.compile("is not finished|was lost"))  # if the old page saw its request end


def test_conversations_are_listed_switched_and_deleted(tab, server):
    ask(tab, server, "First topic", "One.")
    tab.page.get_by_role("link", name="New conversation").click()
    expect(tab.turns).to_have_count(0)
    with held(server, "Two and a", " half."):
        tab.send("Second topic")
        expect(tab.listed).to_have_text(["Second topic", "First topic"])
        tab.listed.last.click()
        expect(tab.answers).to_have_text(["One."])
    tab.listed.first.click()
    tab.answered("Two and a half.")

    tab.page.once("dialog", lambda dialog: dialog.accept())
    tab.button("Delete Second topic").click()
    expect(tab.listed).to_have_text(["First topic"])
    expect(tab.turns).to_have_count(0)
    tab.page.reload()
    tab.listed.click()
    expect(tab.answers).to_have_text(["One."])


def test_two_tabs_add_to_one_conversation_and_lose_nothing(visit, server):
    first = visit()
    ask(first, server, "Start", "Begun.")
    second = visit(first.page.evaluate("location.href"))
    second.answered("Begun.")
    waiting = []
    first.page.route("**/v1/chat/completions", lambda route: waiting.append(route))
    first.send("From the first")
    until(lambda: first.page.title() and waiting, SECONDS)  # routes are handled only during a call to the browser
    expect(second.turns).to_have_count(2)
    assert contents(ask(second, server, "From the second", "To the second.")) == ["Start", "Begun.", "From the second"]
    expect(first.turns).to_have_count(3)
    script(server, "To the first.")
    waiting[0].continue_()
    everything = ["Begun.", "To the first.", "To the second."]
    expect(second.answers).to_have_text(everything)
    first.page.reload()
    expect(first.answers).to_have_text(everything)


def test_an_answer_that_fails_says_so_and_can_be_tried_again(tab, server):
    emit(server, "Half an", InputError("the disk is full"))
    tab.send("Explain")
    expect(tab.turns).to_contain_text("the disk is full")
    script(server, "A whole answer.")
    tab.button("Try again").click()
    tab.answered("A whole answer.")
    tab.page.reload()
    expect(tab.answers).to_have_text(["A whole answer."])

    tab.page.context.set_offline(True)
    tab.send("Still there?")
    expect(tab.notice).to_have_text("The server cannot be reached.")
    expect(tab.box).to_have_value("Still there?")


def test_the_picture_has_the_servers_figures(tab, server):
    script(server, "Read.")
    with tab.page.expect_request("**/v1/chat/completions") as sent:
        tab.send(PROSE[:2500])
    tab.answered("Read.")
    script(server, "Read.")
    memory = server.http.post("/v1/chat/completions", json=sent.value.post_data_json | {"stream": False}).json()[
        "memory"
    ]
    assert memory["folded"] and memory["archived"]
    figure = tab.page.get_by_role("figure", name="Memory")
    expect(figure).to_contain_text(f"{memory['pinned'] + memory['exact']:,} tokens exact")
    expect(figure).to_contain_text(f"{memory['folded']:,} folded")
    expect(figure).to_contain_text(f"{memory['archived']:,} passages archived")
    folded, exact = (figure.locator(f"i.{kind}").last.bounding_box()["width"] for kind in ("folded", "exact"))
    assert folded / exact == pytest.approx(memory["folded"] / memory["exact"], rel=0.2)


def test_a_wrong_key_is_named_and_the_right_one_is_kept(visit):
    with in_thread(key="sesame") as server:
        tab = visit(server.url)
        key, dialog = tab.page.get_by_label("API key"), tab.page.get_by_role("dialog")
        expect(key).to_be_focused()
        expect(dialog).not_to_contain_text("wrong")
        key.fill("wrong 日本")
        key.press("Enter")
        expect(dialog.get_by_role("alert")).to_have_text("That key is wrong.")
        key.press("Escape")
        tab.send("Let me in")
        key.fill("sesame")
        key.press("Enter")
        expect(dialog).to_be_hidden()
        expect(tab.box).to_have_value("Let me in")
        tab.page.reload()
        say(server, "Welcome.")
        tab.send("Let me in")
        tab.answered("Welcome.")
        assert tab.page.evaluate("localStorage.length") == 0


@pytest.mark.parametrize("has_policy", [True, False])
def test_markup_in_a_document_or_an_answer_stays_text_and_fetches_nothing(visit, server, other_site, has_policy):
    tab, requested = visit(bypass_csp=not has_policy), []
    tab.page.context.on("request", lambda request: requested.append(request.url))
    markup = f'<script>window.ran=1</script> <img src="{other_site.url}/a" onerror="window.ran=1">'
    text = VAULT.replace(" is ", f" {markup} ![map]({other_site.url}/b) [go](javascript:ran=1) is ")
    tab.drop("<img src=c>.txt", text.encode())
    ask(tab, server, ABOUT_VAULT, f"<think>\n{markup}\n</think>\n\n{text}", "90210")
    for summary in tab.page.locator(".thoughts > summary, .sources summary").all():
        summary.click()
    for part in (".answer", ".thoughts", ".sources blockquote"):
        expect(tab.page.locator(part).first).to_contain_text(markup)
    expect(tab.answers.get_by_role("link", name="map")).to_have_attribute("href", f"{other_site.url}/b")
    expect(tab.page.locator("body script, main img, nav img, [href^=javascript]")).to_have_count(0)

    # A request of our own comes after any that the text made. Only the policy stops it.
    tab.page.evaluate(
        "url => new Promise(done => Object.assign(new Image(), {onerror: done, src: url}))", f"{other_site.url}/last"
    )
    assert other_site.paths == ([] if has_policy else ["/last"])
    assert not [url for url in requested if not re.search("/page/|/v1/|/last$", url)]
    assert tab.page.evaluate("window.ran") is None


def test_it_works_behind_a_proxy_under_a_prefix(visit, server, proxy):
    ask(visit(f"{proxy.url}/llm/"), server, "Hello", "Through the proxy.")
    assert all(path.startswith("/llm/") for path in proxy.paths)


def test_another_page_cannot_pass_for_it(visit, server, other_site):
    wait_until_idle(server)
    page, before = visit(other_site.url).page, server.metric("prompt_tokens_total")
    body = json.dumps({"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 1})
    send = "([url, options]) => fetch(url, options).then(reply => reply.type, () => 'refused')"
    for mode, outcome in {"cors": "refused", "no-cors": "opaque"}.items():
        options = {"method": "POST", "mode": mode, "body": body, "headers": {"x-tieredkv-page": "1"}}
        assert page.evaluate(send, [f"{server.url}/v1/chat/completions", options]) == outcome
    assert server.metric("prompt_tokens_total") == before


def test_it_works_by_keyboard_at_a_phones_width(visit, server):
    tab = visit(viewport={"width": 320, "height": 640}, color_scheme="dark")
    keyboard = tab.page.keyboard

    def reach(target):
        for _ in range(20):
            keyboard.press("Shift+Tab")
            if target.evaluate("node => node === document.activeElement"):
                return keyboard.press("Enter")
        pytest.fail(f"the keyboard does not reach {target}")

    expect(tab.box).to_be_focused()
    keyboard.insert_text(QUESTION)
    tab.box.dispatch_event("keydown", {"key": "Enter", "isComposing": True})
    keyboard.press("Shift+Enter")
    keyboard.insert_text("w" * 80)
    expect(tab.box).to_have_value(f"{QUESTION}\n{'w' * 80}")
    script(server, ANSWER)
    keyboard.press("Enter")
    tab.answered(ANSWER)
    reach(tab.page.locator(".sources summary"))
    expect(tab.page.locator(".sources blockquote")).to_be_visible()
    ask(tab, server, "Wide things", f"```\n{'x' * 60}\n```\n\n{'|wide' * 9}\n{'|-' * 9}", "wide")
    for part in ("html", "#scroller"):
        assert tab.page.locator(part).evaluate("node => node.scrollWidth") <= 320
    reach(tab.button("Conversations"))
    reach(tab.page.get_by_role("link", name="New conversation"))
    expect(tab.turns).to_have_count(0)
    expect(tab.box).to_be_focused()


def test_it_answers_in_a_browser_that_stores_nothing(tab, server):
    tab.page.add_init_script("indexedDB.open = () => { throw new DOMException('denied') }")
    tab.page.reload()
    ask(tab, server, "One", "First.")
    assert contents(ask(tab, server, "Two", "Second.")) == ["One", "First.", "Two"]
    expect(tab.notice).to_contain_text("a reload will lose it")
