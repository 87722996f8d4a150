import pytest
import torch
import torch.nn.functional as F

from tests.models import logits_of
from tests.stream.vocabularies import PROSE, TEMPLATE, model_for, tokenizer_of
from tieredkv import InputError, attach
from tieredkv.evaluate import story
from tieredkv.runtimes.base import runtime_of

REFERENCES = [story.Reference("What is it?", "It is a statement."), story.Reference("And </s> then?", PROSE[:3000])]


def runtime(template=None):
    tokenizer = tokenizer_of("bytes", template)
    return runtime_of(model_for(tokenizer, max_position_embeddings=512), tokenizer)


@pytest.mark.parametrize("spec", [None, "sink:4,60"])
@pytest.mark.parametrize("template", [None, TEMPLATE])
def test_each_loss_is_that_of_its_answer_read_alone_after_the_text(template, spec):
    prepared = story.prepare(loaded := runtime(template), PROSE, REFERENCES, 10**6)
    assert prepared.room == 512 and len(prepared.questions[1].answer) == story.ANSWER_TOKENS
    for each in (prepared, prepared.without_text()):
        expected = []
        for asked in each.questions:
            ids = torch.tensor([each.ids + asked.question + asked.answer[:-1]])
            logits = logits_of(loaded.model, ids, spec and attach(loaded.model, spec))[0, -len(asked.answer) :]
            expected.append(F.cross_entropy(logits, torch.tensor(asked.answer)).item())
        assert story.measure(loaded, each, spec)[0] == pytest.approx(expected, abs=1e-4)


def test_a_chat_model_gets_the_text_and_the_question_as_one_message():
    prepared = story.prepare(loaded := runtime(TEMPLATE), "A story.", REFERENCES[:1], 100)
    shown = loaded.vocabulary.decode(prepared.ids + prepared.questions[0].question, skip_special_tokens=False)
    assert shown == loaded.render_chat([{"role": "user", "content": "A story.\n\nWhat is it?"}], None)


def test_a_question_that_leaves_no_room_is_refused():
    with pytest.raises(InputError, match="no room for the text"):
        story.prepare(runtime(), "A story.", [story.Reference(PROSE[:9000], "So.")], 100)


def test_a_share_needs_a_gain():
    assert story.share(2.5, 4, 2) == 0.75 and story.share(2.5, 2, 2) is None
