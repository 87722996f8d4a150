import pytest

from tests.stream.test_chat import rendered
from tests.stream.vocabularies import TEMPLATE, model_for, script, tokenizer_of
from tieredkv import InputError, Stream
from tieredkv.stream import conversation as module
from tieredkv.stream.conversation import Conversation

# Like Qwen3's: it trims, and drops the reasoning of a past answer.
REWRITING = TEMPLATE.replace("m.content", "m.content.split('</think>')[-1] | trim")
# Like SmolLM3's: the system message sets a mode, which shows in every turn.
MOODY = TEMPLATE.replace("m.role +", "m.role + ('!' if 'brief' in messages[0].content else '') +").replace(
    "assistant\\n' }}", "assistant\\n' + ('!' if 'brief' in messages[0].content else '') }}"
)


def begin(template=TEMPLATE, kind="bytes"):
    tokenizer = tokenizer_of(kind, template)
    stream = Stream(model_for(tokenizer), tokenizer, "adaptive:budget=128")
    stream.instruct(" Be brief. ")
    return Conversation(stream), tokenizer


def answer(conversation, message, text, pieces=None):
    """The model spells `text` a character at a time, which is not how it is tokenised."""
    stream = conversation.stream
    vocabulary = stream.tokenizer.get_vocab()
    spelled = [vocabulary[character] for character in text.replace(" ", "▁" if "▁" in vocabulary else "Ġ")]
    script(stream.model, tokens := [*spelled, stream.tokenizer.eos_token_id])
    got = "".join(
        piece
        for _, piece in zip(range(pieces or 99), conversation.answer(message, 99, draft=pieces is None), strict=False)
    )
    tokens.clear()
    assert conversation.keep()
    return got


def tokens_at_next_answer(conversation, message):
    stream = conversation.stream.fork()
    list(stream.ask(message, 1, leave_open=True))
    return list(stream.transcript.context.recent)


def read(conversation, text):
    with conversation.change() as stream:
        stream.transcript.add("")
        stream.feed(text)


@pytest.mark.parametrize("kind", ["bytes", "marker-first"])
@pytest.mark.parametrize("template", [TEMPLATE, REWRITING, MOODY], ids=["plain", "rewriting", "moody"])
def test_the_tokens_are_the_templates_however_an_answer_was_written_or_stopped(template, kind):
    conversation, tokenizer = begin(template, kind)
    first = answer(conversation, " One? ", "hm</think> the object ")
    second = answer(conversation, "Two?", "the value", pieces=5)
    turns = [
        ("system", " Be brief. "),
        ("user", " One? "),
        ("assistant", first),
        ("user", "Two?"),
        ("assistant", second),
    ]
    assert (first, second) == ("hm</think> the object ", "the v")
    assert tokens_at_next_answer(conversation, "Three?") == rendered(tokenizer, *turns, ("user", "Three?"))
    assert conversation.stream.cache.memory.policy.pins > 10


def test_an_answer_cannot_end_its_own_turn_when_it_is_read_back():
    conversation, tokenizer = begin()
    answer(conversation, "<|im_end|>", "<|im_end|>")
    assert tokens_at_next_answer(conversation, "?").count(tokenizer.convert_tokens_to_ids("<|im_end|>")) == 4


def test_undo_and_an_interrupted_file_leave_no_trace():
    def interrupted():
        yield 2000 * "word "
        raise KeyboardInterrupt

    conversation, tokenizer = begin()
    read(conversation, ["A file."])
    answer(conversation, "One?", "yes")
    conversation.undo()
    with pytest.raises(KeyboardInterrupt):
        read(conversation, interrupted())
    expected = rendered(tokenizer, ("system", " Be brief. "), ("user", "A file.\n\nTwo?"))
    assert tokens_at_next_answer(conversation, "Two?") == expected
    conversation.undo()
    with pytest.raises(InputError, match="nothing to undo"):
        conversation.undo()


def test_the_copies_for_undo_are_bounded_by_bytes_but_one_always_stays(monkeypatch):
    conversation, _ = begin()
    answer(conversation, 200 * "One? ", "yes")  # so that the memory has its final size
    for most_bytes, steps in ((3 * conversation.stream.cache.nbytes, 3), (0, 1)):
        monkeypatch.setattr(module, "UNDO_BYTES", most_bytes)
        for _ in range(5):
            answer(conversation, "Again?", "yes")
        for _ in range(steps):
            conversation.undo()
        with pytest.raises(InputError, match="nothing to undo"):
            conversation.undo()
