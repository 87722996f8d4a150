import json
import random

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from transformers import AutoModel, AutoModelForSequenceClassification, AutoTokenizer

from tests.archive.test_archive import quick
from tests.stream.vocabularies import PROSE
from tieredkv.archive import matching, semantic
from tieredkv.archive.archive import Archive
from tieredkv.archive.passage import ASSISTANT, TOOL, USER, Passage
from tieredkv.archive.ranking import search
from tieredkv.session.retrieval import Question, quoted, retrieve

FACTS = {
    "lease": ("The lease of the warehouse was signed by Odalys Ferreira.", "Who signs warehouse leases?"),
    "chinese": ("仓库的钥匙放在三楼的蓝色抽屉里。", "钥匙放在哪里？"),
    "japanese": ("田中さんの猫の名前はミルクです。", "猫の名前は何ですか？"),
    "korean": ("회의는 목요일에 부산에서 열립니다.", "회의가 어디에서 열립니까?"),
    "russian": ("Ключ от склада лежит у сторожа.", "Где ключ от склада?"),
    "hindi": ("गोदाम की चाबी चौकीदार के पास है।", "चाबी किसके पास है?"),
    "accents": ("Le café de Zoé ferme à minuit.", "cafe de Zoe"),
    "camel": ("int parseRetryBudget(char *s) { return 17; }", "Where is the retry budget parsed?"),
    "snake": ("max_backoff_seconds = 340", "What is max_backoff_seconds?"),
    "invoice": ("INV-2041 is overdue, and INV-2040 is paid.", "Is INV-2041 paid?"),
}


@pytest.fixture(scope="module")
def library():
    archive = Archive()
    archive.add(PROSE, "manual")
    for name, (fact, _) in FACTS.items():
        archive.add(fact, f"{len(archive.sources)}/{name[::-1]}")
    return archive


def recalled(archive, question, room=1300):
    return retrieve(Question(question), archive, room, lambda text: len(text) // 4).passages or []


def talk(archive, *messages):
    for number, message in enumerate(messages):
        archive.add_message(message, ASSISTANT if number % 2 else USER)


@pytest.mark.parametrize(("fact", "question"), FACTS.values(), ids=FACTS)
def test_words_alone_find_a_fact_in_any_script(library, fact, question):
    assert search(library, question, 1)[0].text == fact == recalled(library, question)[0].text


@quick
@given(st.lists(st.text() | st.sampled_from(['"', "*", " NOT ", " NEAR(", "told:", "-", "^", "\0", "';--"])))
def test_nothing_in_a_question_is_syntax(library, junk):
    assert FACTS["lease"][0] in [each.text for each in search(library, "".join(junk)[:60] + " NOT Odalys Ferreira", 3)]
    recalled(library, "".join(junk))


@pytest.mark.parametrize(
    "question", ["Who won the World Cup in 1998?", "Hello!", "How do I bake sourdough bread?", "?"]
)
def test_nothing_is_recalled_for_a_question_about_something_else(library, question):
    assert recalled(library, question) == []


def test_passages_keep_to_their_room(library):
    few, many = (recalled(library, "When is an exception raised?", room) for room in (100, 320))
    assert 0 < sum(len(each.text) for each in few) <= 404 < sum(len(each.text) for each in many) <= 1300


def test_a_question_is_labelled():
    passages = [Passage("It weighs a ton.")]
    for question in ("Why is it heavy?", "What does it do?", "What happens if it falls?", "Who made it? And why?"):
        assert quoted(passages, question=question).endswith("ton.\n\nQuestion: ")
    for question in ("How heavy is it?", "What is the weight?", "In which year was it made?"):
        assert quoted(passages, question=question).endswith("one sentence, from the text above. Question: ")
    assert quoted(passages, question="Heavy.").endswith("ton.\n\n") and quoted([], question="How heavy?") == ""


@pytest.mark.parametrize(
    ("text", "forms"),
    [
        ("Срок договора истекает весной.", ["договор", "Когда истекают договоры?"]),
        ("Die Rechnungen liegen im Keller.", ["Rechnung", "Wo liegt die Rechnung?", "When is the Rechnung due?"]),
        ("Die Rechnung ist bezahlt.", ["Rechnungen", "What about the Rechnungen?"]),
        ("Kopia umowy leży w szafie.", ["umowa", "Gdzie jest umowa?", "umowie"]),
        ("Biuro w Łodzi jest zamknięte.", ["lodzi"]),
        ("Faturaları dolaba koyduk.", ["fatura", "FATURALARI"]),
        ("İstanbul ofisi kapalı.", ["istanbul", "kapali"]),
        ("وضعنا الكتاب في الخزانة.", ["كتاب", "والكتاب", "بالكتاب", "كِتَاب"]),
        ("Die Straße ist gesperrt.", ["Strasse", "STRASSE"]),
        ("Der Fluss ist tief.", ["Fluß"]),
        ("Ёлка стоит в зале.", ["елка", "ёлки"]),
        ("Les contrats sont signés.", ["contrat signé"]),
        ("Το συμβόλαιο έληξε.", ["συμβολαίου"]),
    ],
)
def test_a_word_is_found_in_its_other_forms(library, text, forms):
    archive = library.fork()
    archive.add(text, "note")
    for form in forms:
        assert [each.text for each in search(archive, form, 1)] == [text], form


@pytest.mark.parametrize(
    ("old", "new", "question"),
    [
        ("My locker code is 4471.", "My locker code is now 9038.", "What is my locker code?"),
        ("The review is on Monday.", "We have moved the review, so it is on Friday after all.", "When is the review?"),
    ],
)
def test_a_correction_comes_first_and_is_shown_last(old, new, question):
    archive, filler = Archive(), ["It rains today.", "So it does."] * 10
    talk(archive, old, "Noted.", *filler, new, "Noted.", *filler)
    found = recalled(archive, question)
    assert [each.text for each in found[:2]] == [new, old]
    shown = quoted(found[:2], question=question)
    assert shown.startswith(f'Earlier, in turn 1, I wrote: "{old}"\nLater, in turn 12, I wrote: "{new}"\n\n')
    assert f'The latest on this is: "{new}"' in shown


def test_a_correction_in_the_next_message_needs_no_word_of_the_question():
    archive = Archive()
    talk(archive, "My locker code is 4471.", "Noted.", "Sorry, I meant 9038.", "Noted.", "It rains.", "So it does.")
    assert recalled(archive, "What is my locker code?")[0].text == "Sorry, I meant 9038."


@pytest.mark.parametrize(
    ("question", "text"),
    [
        ("What was the very first thing I asked you?", "Query 1?"),
        ("What did I ask you first?", "Query 1?"),
        ("What did I say at the start of this conversation?", "Query 1?"),
        ("Repeat my second question.", "Query 2?"),
        ("What was your first answer?", "Reply 1."),
        ("What was my last message?", "The first thing that I asked for was tea."),
        ("What was the first thing I asked for, tea or coffee?", "The first thing that I asked for was tea."),
    ],
)
def test_a_message_is_found_by_its_place_in_the_conversation(question, text):
    archive = Archive()
    talk(archive, *(each for turn in range(1, 12) for each in (f"Query {turn}?", f"Reply {turn}.")))
    talk(archive, "The first thing that I asked for was tea.", "Yes.")
    assert recalled(archive, question)[0].text == text


def test_the_very_form_of_a_word_comes_before_others_that_start_alike():
    archive = Archive()
    archive.add("The station is far.", "a")
    archive.add("The state is saved.", "b")
    assert search(archive, "state", 1)[0].source == "b"


@pytest.mark.parametrize(
    ("question", "field"),
    [("Who is the owner of order 7?", '"owner": "Ann7"'), ("What total has Ann7?", '"total": 7.5')],
)
def test_one_result_of_many_alike_is_shown_alone_and_its_field_is_repeated(question, field):
    archive = Archive()
    for number in range(40):
        record = {"order": number, "owner": f"Ann{number}", "total": number + 0.5, "note": "Sent by rail."}
        archive.add_message(json.dumps(record), TOOL)
    (found,) = recalled(archive, question)
    shown = quoted([found], question=question)
    assert shown.startswith(f"Question: {question}") and shown.endswith(f"The closest part is: {field}\n\nQuestion: ")


@pytest.mark.parametrize(
    ("question", "count"), [("Which red kayak has Ann sold?", 1), ("Which red kayaks has Ann sold?", 2)]
)
def test_passages_end_where_their_scores_drop_unless_a_list_is_wanted(question, count):
    archive = Archive()
    for number, text in enumerate(["Ann sold a red kayak.", "It rains.", "Ann gave a kayak away.", "It snows."]):
        archive.add(text, str(number))
    assert len(recalled(archive, question)) == count


def test_a_task_is_not_matched_by_words_that_are_strewn_over_several_results():
    archive = Archive()
    for text in ["The crates are here.", "Count them.", "Weigh them."] * 5:
        archive.add_message(text, TOOL)
    assert recalled(archive, "Count and weigh the crates.") == [] != recalled(archive, "Count the crates?")


def test_a_second_search_follows_a_name(library):
    archive = library.fork()
    archive.add("The keeper of the Tresco lighthouse on the western cliff is Ilse Brandvold.", "a")
    for number in range(40):
        archive.add(f"Person{number} was born in Town{number}.", f"b{number}")
    archive.add("Ilse Brandvold was born in Narvik.", "c")
    found = recalled(archive, "Where was the keeper of the Tresco lighthouse on the western cliff born?", 60)
    assert [each.source for each in found[:2]] == ["a", "c"]


def test_a_file_is_found_by_its_name():
    archive = Archive()
    archive.add("Buy milk and eggs.", "notes/shopping_list.md")
    archive.add("Call the plumber.", "notes/todo.md")
    assert quoted(recalled(archive, "What is in todo.md?")[:1]) == "[From notes/todo.md]\nCall the plumber.\n\n"


def test_a_follow_up_takes_its_subject_from_the_turn_before(library):
    archive = library.fork()
    assert recalled(archive, "And when was that?") == []
    talk(archive, "Who signed the warehouse lease?", "Someone did.")
    assert recalled(archive, "And when was that?")[0].text == FACTS["lease"][0]


def test_two_hundred_answers_do_not_crowd_out_their_source(library):
    archive, (fact, _) = library.fork(), FACTS["lease"]
    questions = ["Who signed the warehouse lease?", "Tell me who signed the lease", "The lease. Signed by whom?"]
    for turn in range(200):
        talk(archive, questions[turn % 3], f"The warehouse lease was signed, yes signed, by {turn} people.")
    for question in questions:
        assert search(archive, question, 1)[0].text == fact
        assert [each.text for each in recalled(archive, question) if each.speaker == ASSISTANT] == []
        assert recalled(archive, question)[0].text == fact


@pytest.mark.parametrize(
    ("told", "question"),
    [
        ("I am allergic to penicillin, is ibuprofen safe?", "What medicine am I allergic to?"),
        ("我的猫叫小白，你觉得怎么样？", "我的猫叫什么名字？"),
        ("I am allergic to peanuts, is this safe?", "Am I allergic, and is this safe?"),
        ("State Farm is my insurer.", "Which company is my insurer?"),
        ("Remind me that the boiler engineer is Tomasz.", "Who services the boiler?"),
    ],
)
def test_a_fact_within_a_request_is_recalled(told, question):
    archive = Archive()
    talk(archive, told, "Fine.", *["It rains today.", "So it does."] * 30)
    assert recalled(archive, question)[0].text == told


@pytest.mark.parametrize(
    ("told", "question"),
    [
        ("I work as a nurse.", "Where do I work?"),
        ("My favourite class is pottery.", "Which class is my favourite?"),
    ],
)
def test_a_question_about_the_user_goes_to_what_the_user_told(library, told, question):
    archive = library.fork()
    archive.add("The job of this class is to name a favourite city.", "notes")
    talk(archive, told, "Fine.", *["It rains today.", "So it does."] * 30)
    assert recalled(archive, question)[0].text == told


def test_what_only_the_assistant_said_is_recalled():
    archive = Archive()
    talk(archive, "Suggest a name for my boat.", "Call it the Saucy Pelican.", "Thanks.", "You are welcome.")
    assert "Saucy Pelican" in quoted(recalled(archive, "Why the Saucy Pelican?"))
    assert "Saucy Pelican" in quoted(recalled(archive, "What name did you suggest for my boat?"))


def test_the_extra_finds_a_fact_that_shares_no_word_with_the_question(monkeypatch):
    def asked():
        archive = Archive()
        talk(archive, "I work as a nurse in Leeds.", "Nice.", "My cat likes boxes.", "They do.", "It rains.", "Oh.")
        archive.add(PROSE[:2000], "manual", skimmed=True)
        return archive, [passage.text for passage in recalled(archive, "What does my pet enjoy?")]

    assert asked()[1] == []
    monkeypatch.delenv(semantic.SWITCH)
    archive, found = asked()
    assert found[0] == "My cat likes boxes."
    assert recalled(archive, "What is my job?")[0].text == "I work as a nurse in Leeds."
    assert len(archive.index.embeddings()[1]) == 3  # skimming stays fast
    assert recalled(archive, "Who won the World Cup in 1998?") == []


def test_the_encoder_gives_what_transformers_gives(monkeypatch):
    monkeypatch.delenv(semantic.SWITCH)
    question, texts = "What does assert do?", ["Hi", PROSE[:300], PROSE[300:3000], "日本語"]
    logits, embeddings = semantic.relevance(question, texts), semantic.embedded(texts)
    tokenizer, embedder = AutoTokenizer.from_pretrained(semantic.EMBEDDER), AutoModel.from_pretrained(semantic.EMBEDDER)
    reranker = AutoModelForSequenceClassification.from_pretrained(semantic.RERANKER)
    for text, logit, embedding in zip(texts, logits, embeddings, strict=True):
        alone, pair = (
            tokenizer(*each, truncation=True, max_length=256, return_tensors="pt")
            for each in ([text], [question, text])
        )
        mean = embedder(**alone).last_hidden_state[0].mean(0).detach().numpy()
        assert np.abs(np.frombuffer(embedding, np.int8) - mean * 127 / np.abs(mean).max()).max() < 1
        assert logit == pytest.approx(reranker(**pair).logits.item(), abs=0.02)


def test_common_words_are_sampled_in_a_large_archive_and_the_best_passage_is_still_found(monkeypatch, work):
    chance, archive = random.Random(0), Archive()
    for number in range(3000):
        archive.add(" ".join(chance.sample(["oak", "elm", "ash", "fir", "yew", "box"], 2)) + ".", f"wood/{number}")
    for number, text in enumerate(["Quince.", "Oak, by a quince.", "Fir, then oak, then yew."]):
        archive.add(text, f"late/{number}")
    talk(archive, "My own tree is an elm.")
    queries = ["oak quince", "yew or fir or oak", "Where is my elm?", "ash box", "elm", "wood"]
    exact = [search(archive, query, 1) for query in queries]
    monkeypatch.setattr(matching, "EXACT", 100)
    monkeypatch.setattr(matching, "SAMPLE", 50)
    assert [search(archive, query, 1) for query in queries] == exact
    assert [found.source for (found,) in exact[:3]] == ["late/1", "late/2", "conversation"]
    with work() as done:
        search(archive, "elm", 1)
    assert done.steps < 300  # of a thousand matches


@pytest.mark.parametrize("word", ["running", "organizations", "relativity", "Häuser"])
def test_a_word_alone_finds_itself(word):
    archive = Archive()
    archive.add(f"We spoke of {word} today.", "notes")
    assert search(archive, word, 1)


@pytest.mark.parametrize(
    ("text", "question"),
    [("Die Rechnung kam.", "Was ist in den Rechnungen?"), ("Срок договора истёк.", "Когда истекает договор?")],
)
def test_the_question_words_of_another_language_need_not_be_in_a_passage(text, question):
    archive = Archive()
    archive.add(text, "notes", skimmed=True)
    assert [passage.text for passage in recalled(archive, question)] == [text]
