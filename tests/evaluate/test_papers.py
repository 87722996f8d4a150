import pytest
import torch
import torch.nn.functional as F

from tests.models import VOCABULARY, logits_of, random_ids, tiny_model
from tieredkv import InputError, UnsupportedError, attach
from tieredkv.evaluate.papers import cut_passages, distinct_ratios, short_range_probe, stream_health, validation_loss

TRAINED = 200
TEXT = random_ids(1300)[0]
SHORT = {"length": 64, "window": 16}


@pytest.fixture
def model():
    return tiny_model(max_position_embeddings=TRAINED)


def test_passages_are_spread_out_and_never_overlap():
    assert cut_passages(torch.arange(11), 3, 2).tolist() == [[0, 1], [3, 4], [6, 7]]
    assert cut_passages(torch.arange(6), 3, 2).tolist() == [[0, 1], [2, 3], [4, 5]]
    with pytest.raises(InputError, match="too short"):
        cut_passages(torch.arange(5), 3, 2)


def test_distinct_ratios_count_whole_windows():
    assert distinct_ratios(torch.tensor([1, 2, 3, 4, 5, 5, 5, 5, 6, 7, 6, 7, 8]), 4) == [1, 0.25, 0.5]


@pytest.mark.parametrize("fill", [None, 70])
def test_the_ordinary_cache_agrees_with_itself(model, fill):
    probe = short_range_probe(model, TEXT, None, passages=2, fill=fill)
    assert (probe.empty, probe.full, probe.fill) == ([70, 70], [70, 70], fill or TRAINED - 70)


def test_the_probe_sees_a_loss_only_once_the_memory_is_full(model):
    probe = short_range_probe(model, TEXT, "sink:4,76", passages=3)
    batch = torch.from_numpy(cut_passages(TEXT, 3, TRAINED))
    agrees = logits_of(model, batch).argmax(-1) == logits_of(model, batch, attach(model, "sink:4,76")).argmax(-1)
    assert probe.empty == [70, 70, 70]
    assert probe.full == agrees[:, -70:].sum(1).tolist()
    assert max(probe.full) < 70


@pytest.mark.parametrize("spec", [None, "kmeans:m=32"])
def test_validation_is_the_loss_of_one_forward_over_twice_the_trained_length(model, spec):
    result = validation_loss(model, TEXT, spec, passages=3)
    batch = torch.from_numpy(cut_passages(TEXT, 3, 2 * TRAINED + 1))
    logits = logits_of(model, batch[:, :-1], attach(model, spec) if spec else None)
    loss = F.cross_entropy(logits.transpose(1, 2), batch[:, 1:], reduction="none")
    assert result.losses == pytest.approx(loss.mean(1).tolist(), abs=1e-4)
    assert result.past_trained == pytest.approx(loss[:, TRAINED:].mean(1).tolist(), abs=1e-4)
    assert result.by_position == pytest.approx(loss.mean(0).tolist(), abs=1e-3)
    assert any(result.counts.values()) == (spec is not None)


@pytest.mark.parametrize("spec", [None, "sink:4,28"])
def test_a_seed_gives_the_same_stream_whatever_runs_beside_it(model, spec):
    together = stream_health(model, TEXT, spec, **SHORT)
    assert stream_health(model, TEXT, spec, seeds=[2], **SHORT).tokens == together.tokens[2:]
    assert together.tokens[0] != together.tokens[1]
    assert together.floors == [min(distinct_ratios(torch.tensor(stream), 16)) for stream in together.tokens]


def test_a_cold_stream_is_the_greedy_continuation_through_the_memory(model):
    (stream,) = stream_health(model, TEXT, "sink:4,28", seeds=[0], temperature=1e-5, **SHORT).tokens
    whole = torch.cat([TEXT[:16], torch.tensor(stream)])[None]
    assert logits_of(model, whole, attach(model, "sink:4,28"))[0, 15:-1].argmax(-1).tolist() == stream
    assert logits_of(model, whole)[0, 15:-1].argmax(-1).tolist() != stream


def test_tokens_are_drawn_at_their_tempered_odds_and_the_end_token_stops_nothing():
    model = tiny_model(eos_token_id=5)
    logits = torch.full((VOCABULARY,), -torch.inf).index_put([torch.tensor([5, 9])], torch.tensor([2.0, 1.0]).log())
    model.lm_head.register_forward_hook(lambda _, __, out: logits.expand_as(out))
    health = stream_health(model, TEXT, None, seeds=range(16), length=128, window=64, temperature=0.5)
    tokens = torch.tensor(health.tokens)
    assert tokens.shape == (16, 128)
    assert (tokens == 5).float().mean().item() == pytest.approx(4 / 5, abs=0.03)
    assert health.floors == [2 / 64] * 16


def test_a_stream_from_bad_numbers_is_refused(model):
    model.lm_head.weight.data[3] = torch.nan
    with pytest.raises(InputError, match="not finite"):
        stream_health(model, TEXT, None, **SHORT)


@pytest.mark.parametrize(
    ("measure", "options", "cause"),
    [
        (short_range_probe, {"fill": 131}, "trained length"),
        (short_range_probe, {"passages": 10}, "too short"),
        (short_range_probe, {"passages": 0}, "one passage"),
        (validation_loss, {"passages": 4}, "too short"),
        (stream_health, {"seeds": []}, "one seed"),
        (stream_health, {"length": 300}, "whole windows"),
        (stream_health, {"temperature": 0}, "temperature"),
    ],
)
def test_bad_options_name_the_cause(model, measure, options, cause):
    with pytest.raises(InputError, match=cause):
        measure(model, TEXT, None, **options)


@pytest.mark.parametrize("measure", [stream_health, validation_loss])
def test_learned_positions_cannot_go_past_the_trained_length(measure):
    with pytest.raises(UnsupportedError, match="without RoPE"):
        measure(tiny_model("gpt2", max_position_embeddings=TRAINED), TEXT, None)
