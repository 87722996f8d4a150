import pytest

from tests.stream.test_chat import rendered
from tests.stream.vocabularies import TEMPLATE, model_for, script, tokenizer_of
from tieredkv import InputError, Stream
from tieredkv.stream.chat import Chat
from tieredkv.stream.conversation import Conversation

# Like Qwen3's: it trims, and drops the reasoning of a past answer.
REWRITING = TEMPLATE.replace("m.content", "m.content.split('</think>')[-1] | trim")
# Like SmolLM3's: the system message sets a mode, which shows in every turn.
MOODY = TEMPLATE.replace("m.role +", "m.role + ('!' if 'brief' in messages[0].content else '') +").replace(
    "assistant\\n' }}", "assistant\\n' + ('!' if 'brief' in messages[0].content else '') }}"
)


def begin(template=TEMPLATE, kind="bytes"):
    tokenizer = tokenizer_of(kind, template)
    chat = Chat(Stream(model_for(tokenizer), tokenizer, "adaptive:budget=128"))
    chat.instruct(" Be brief. ")
    return Conversation(chat), tokenizer


def answer(conversation, message, text, pieces=None):
    """The model spells `text` a character at a time, which is not how it is tokenised."""
    stream = conversation.chat.stream
    vocabulary = stream.tokenizer.get_vocab()
    spelled = [vocabulary[character] for character in text.replace(" ", "▁" if "▁" in vocabulary else "Ġ")]
    script(stream.model, tokens := [*spelled, stream.tokenizer.eos_token_id])
    got = "".join(piece for _, piece in zip(range(pieces or 99), conversation.answer(message, 99), strict=False))
    tokens.clear()
    assert conversation.keep()
    return got


def tokens_at_next_answer(conversation, message):
    chat = conversation.chat.fork()
    chat.ask(message)
    chat.end_message()
    list(chat.generate(1))
    return list(chat.stream._recent)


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
    assert conversation.chat.stream.cache.memory.policy.pins > 10


def test_an_answer_cannot_end_its_own_turn_when_it_is_read_back():
    conversation, tokenizer = begin()
    answer(conversation, "<|im_end|>", "<|im_end|>")
    assert tokens_at_next_answer(conversation, "?").count(tokenizer.convert_tokens_to_ids("<|im_end|>")) == 4


def test_undo_and_an_interrupted_file_leave_no_trace():
    def interrupted():
        yield 2000 * "word "
        raise KeyboardInterrupt

    conversation, tokenizer = begin()
    conversation.read(["A file."])
    answer(conversation, "One?", "yes")
    conversation.undo()
    with pytest.raises(KeyboardInterrupt):
        conversation.read(interrupted())
    expected = rendered(tokenizer, ("system", " Be brief. "), ("user", "A file.\n\nTwo?"))
    assert tokens_at_next_answer(conversation, "Two?") == expected
    conversation.undo()
    with pytest.raises(InputError, match="nothing to undo"):
        conversation.undo()
