import random

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.archive.test_archive import quick
from tests.stream.vocabularies import PROSE
from tieredkv.archive import matching, semantic
from tieredkv.archive.archive import Archive
from tieredkv.archive.passage import ASSISTANT, USER, Passage
from tieredkv.archive.ranking import search
from tieredkv.archive.recall import recall
from tieredkv.session.retrieval import quoted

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


def recalled(archive, question, room=320):
    return recall(archive, question, room, lambda text: len(text) // 4)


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


@pytest.mark.parametrize(
    ("after", "question", "shown"),
    [
        ("Rain fell all day.", "How heavy is the harbour crane?", ""),
        ("It was twice that once. Rain fell.", "How heavy is the harbour crane?", "It was twice that once. "),
        ("Each crane has a driver.", "How heavy is the harbour crane?", None),
        ("Rain fell all day.", "Tell me about the harbour crane", None),
    ],
)
def test_a_statement_that_stands_alone_is_shown_alone(after, question, shown):
    before, fact, archive = "Dinner is at six.\n", "The harbour crane weighs 4120 kilograms.\n", Archive()
    archive.add(before + fact + after, "log")
    (found,) = recalled(archive, question)
    expected = (before + fact + after, 0, 1) if shown is None else (fact + shown, len(before), 2)
    assert (found.text, found.start, found.line) == expected


def test_a_question_is_labelled_except_after_a_transcript():
    prose, transcript = [Passage("It weighs a ton.")], [Passage("Is it heavy?\nAnn: It weighs a ton.")]
    assert quoted(prose, question="How heavy?").endswith("ton.\n\nQuestion: ")
    assert quoted(prose, question="Heavy.").endswith("ton.\n\n") and quoted([], question="How heavy?") == ""
    assert quoted(transcript, question="How heavy?").endswith("ton.\n\n")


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
        ("I work as a nurse.", "What is my job?"),
        ("I'm a welder, by the way.", "What do I do for a living?"),
        ("We moved, and I live in Leeds now.", "Which city am I in?"),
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
    assert len(archive.index.vectors()[1]) == 3  # skimming stays fast
    assert recalled(archive, "Who won the World Cup in 1998?") == []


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
