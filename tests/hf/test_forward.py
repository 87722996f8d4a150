"""A plain forward pass with our cache."""

import copy
import gc
import threading

import pytest
import torch
import transformers

import tieredkv
from tests.layers import stored
from tests.models import divergence, logits_of, random_ids, tiny_model
from tieredkv.runtimes import transformers as hf
from tieredkv.runtimes.transformers import cache_argument

SPEC = "adaptive:budget=256,bits=8"  # with fewer bits, every head could hold these short texts
BOUNDED = [SPEC, "evict:budget=256", "sink:4,252", "kmeans", "tiered"]


@pytest.fixture
def model():
    return tiny_model()


def folded(cache):
    return cache.counts["merges"] + cache.counts["deaths"] > 0 or cache.spec.startswith("sink")


def reachable_bytes(root):
    storages, seen, queue = {}, set(), [root]
    while queue:
        item = queue.pop()
        if id(item) not in seen and not isinstance(item, type):
            seen.add(id(item))
            if isinstance(item, torch.Tensor):
                storages[item.untyped_storage().data_ptr()] = item.untyped_storage().nbytes()
            else:
                queue += gc.get_referents(item)
    return sum(storages.values())


@pytest.mark.parametrize("spec", BOUNDED)
def test_bytes_do_not_grow_and_are_all_counted(model, spec):
    cache = tieredkv.attach(model, spec)
    logits_of(model, random_ids(2000), cache)
    early = cache.nbytes
    logits_of(model, random_ids(20_000), cache)
    assert folded(cache) and cache.tokens_seen == 22_000
    assert cache.handle.tolist() == [id(cache)]  # its address, which remembers nothing
    assert 0 < reachable_bytes(cache) - cache.handle.nbytes <= cache.nbytes == early


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize("policy", ["adaptive", "evict"])
def test_the_budget_is_kept_and_used(policy, dtype):
    model = tiny_model(dtype=dtype)
    token_bytes = 2 * 2 * 2 * 16 * dtype.itemsize
    for budget, allowed in (("256", 256 * token_bytes), ("100KiB", 102_400)):
        cache = tieredkv.attach(model, f"{policy}:budget={budget}")
        assert logits_of(model, random_ids(1200), cache).isfinite().all()
        assert folded(cache) and 0.98 * allowed < cache.nbytes <= allowed


def test_a_budget_that_does_not_fit_is_refused_with_what_would(model):
    with pytest.raises(tieredkv.SpecError, match=r"at least \d+ tokens, or \d+KiB"):
        tieredkv.attach(model, "adaptive:budget=10KiB")
    with pytest.raises(tieredkv.SpecError, match="too small for 250 pinned"):
        tieredkv.attach(model, SPEC).pin(250)


@pytest.mark.parametrize("length", [1, 4, 31, 32, 33, 190, 255, 256, 257])
def test_every_edge_length_works(model, length):
    ids = random_ids(length)
    got = logits_of(model, ids, tieredkv.attach(model, SPEC))
    assert got.isfinite().all()
    torch.testing.assert_close(got[:, :192], logits_of(model, ids)[:, :192], atol=1e-4, rtol=0)


def test_ids_and_masks_may_lie_in_memory_in_any_order(model):
    ids, mask = random_ids(2, rows=30).T, (torch.arange(30)[:, None] >= torch.tensor([0, 9])).long().T
    got, expected = (
        logits_of(model, each(ids), tieredkv.attach(model, SPEC), attention_mask=each(mask))
        for each in (lambda x: x, torch.Tensor.contiguous)
    )
    assert not mask.is_contiguous() and torch.equal(got, expected)


@pytest.mark.parametrize("count", [10.5, -1, "4"])
def test_only_a_whole_number_of_tokens_can_be_pinned(model, count):
    with pytest.raises(tieredkv.InputError, match="whole number"):
        tieredkv.attach(model, SPEC).pin(count)


def test_no_tokens_is_nothing_to_read(model):
    with pytest.raises(tieredkv.InputError, match="nothing to read"):
        model(random_ids(0), **cache_argument(model, tieredkv.attach(model, SPEC)))


@pytest.mark.parametrize("rope", ["raw", "reindex"])
def test_kmeans_equals_the_stock_model_while_slots_are_free(model, rope):
    ids = random_ids(64)
    got = logits_of(model, ids, tieredkv.attach(model, f"kmeans:m=64,leak=0,rope={rope}"))
    torch.testing.assert_close(got, logits_of(model, ids), atol=2e-5, rtol=0)


@pytest.mark.parametrize("trained", [1024, 250])
@pytest.mark.parametrize("policy", ["adaptive", "evict"])
def test_a_budget_above_the_trained_length_is_exact_up_to_it(policy, trained):
    model, ids = tiny_model(max_position_embeddings=trained), random_ids(trained)
    got = logits_of(model, ids, tieredkv.attach(model, f"{policy}:budget=2000"))
    torch.testing.assert_close(got, logits_of(model, ids), atol=1e-3, rtol=0)


@pytest.mark.parametrize("pieces", [1, 7, 32, 33])
def test_chunking_does_not_change_predictions(model, pieces):
    ids, caches = random_ids(1000), [tieredkv.attach(model, SPEC) for _ in range(2)]
    whole, cut = logits_of(model, ids, caches[0]), logits_of(model, ids, caches[1], pieces)
    assert folded(caches[0])
    assert divergence(whole, cut) < 1e-3 * divergence(logits_of(model, ids), whole)


def test_positions_continue_from_tokens_seen_not_slots_held():
    """In one layer a sink memory without sinks sees just its window, wherever that lies."""
    model, ids = tiny_model(num_hidden_layers=1), random_ids(507)
    cache = tieredkv.attach(model, "sink:0,50")
    got = logits_of(model, ids, cache, [500, 7])
    for end in range(501, 508):
        torch.testing.assert_close(got[:, end - 1], logits_of(model, ids[:, end - 50 : end])[:, -1], atol=1e-4, rtol=0)


@pytest.mark.parametrize("spec", BOUNDED)
def test_the_last_token_changes_no_earlier_logits(model, spec):
    ids = random_ids(480)
    other = torch.cat([ids[:, :-1], ids[:, -1:] % 200 + 1], 1)
    first, second = (logits_of(model, each, tieredkv.attach(model, spec)) for each in (ids, other))
    assert torch.equal(first[:, :-1], second[:, :-1])
    assert not torch.equal(first[:, -1], second[:, -1])


def test_pinned_tokens_outlive_fifty_folds(model):
    cache = tieredkv.attach(model, "adaptive:budget=128")
    cache.pin(10)
    logits_of(model, random_ids(10), cache)
    pinned = [(state["keys"][:, :10].clone(), state["values"][:, :10].clone()) for state in stored(cache.memory)]
    logits_of(model, random_ids(400), cache)
    logits_of(model, random_ids(50 * 16), cache, 1)
    assert cache.counts["merges"] + cache.counts["deaths"] >= 50 * 16 * 4
    for state, (keys, values) in zip(stored(cache.memory), pinned, strict=True):
        assert keys.all() and torch.equal(state["keys"][:, :10], keys)
        assert torch.equal(state["values"][:, :10], values)


@pytest.mark.parametrize("spec", [SPEC, "tiered"])
def test_caches_on_one_model_know_nothing_of_each_other(model, spec):
    texts = [random_ids(600, seed=seed) for seed in (1, 2)]
    alone = [logits_of(fresh := tiny_model(), ids, tieredkv.attach(fresh, spec), 100) for ids in texts]
    in_turn = [logits_of(model, ids, tieredkv.attach(model, spec), 100) for ids in texts]
    caches = [tieredkv.attach(model, spec) for _ in texts]
    steps = [[logits_of(model, texts[i][:, at : at + 100], caches[i]) for i in (0, 1)] for at in range(0, 600, 100)]
    for i in (0, 1):
        assert folded(caches[i]) and torch.equal(in_turn[i], alone[i])
        assert torch.equal(torch.cat([step[i] for step in steps], 1), alone[i])


def test_threads_may_share_a_model(model):
    ids, results = random_ids(400), {}

    def read(spec):
        results[spec] = logits_of(model, ids, spec and tieredkv.attach(model, spec), spec and 5)

    expected = {spec: read(spec) or results.pop(spec) for spec in (SPEC, "tiered", None)}
    threads = [threading.Thread(target=read, args=(spec,)) for spec in expected]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    torch.testing.assert_close([results[spec] for spec in expected], list(expected.values()))


@pytest.mark.parametrize("spec", [SPEC, "sink:4,252", "tiered"])
def test_each_row_of_a_padded_batch_is_as_if_alone(model, spec):
    ids, lengths = random_ids(900, rows=3), [40, 300, 900]
    mask = torch.arange(900) >= 900 - torch.tensor(lengths)[:, None]
    cache = tieredkv.attach(model, spec)
    together = logits_of(model, ids, cache, attention_mask=mask.long())
    assert folded(cache) and cache.tokens_seen == 900
    for row, length in enumerate(lengths):
        alone = logits_of(model, ids[row : row + 1, -length:], tieredkv.attach(model, spec))
        assert divergence(alone, together[row : row + 1, -length:]) < 1e-5


@pytest.mark.parametrize("spec", [SPEC, "evict:budget=256", "tiered:rope=reindex"])
def test_a_nan_stays_in_its_row_and_is_never_saved(model, spec, tmp_path):
    ids = random_ids(600, rows=2)
    expected = logits_of(model, ids, tieredkv.attach(model, spec), 300)

    def spoil(module, inputs, keys):
        keys[0, 200, 0] = torch.nan

    cache, hook = tieredkv.attach(model, spec), model.model.layers[0].self_attn.k_proj.register_forward_hook(spoil)
    got = logits_of(model, ids, cache, 300)
    hook.remove()
    assert folded(cache) and got[0].isnan().any() and torch.equal(got[1], expected[1])
    with pytest.raises(tieredkv.StateError, match="row 0 holds NaN"):
        cache.save(tmp_path / "state")
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("spec", [SPEC, "tiered"])
def test_five_thousand_copies_of_one_token_stay_finite(model, spec):
    cache = tieredkv.attach(model, spec)
    assert logits_of(model, torch.full((1, 5000), 7), cache).isfinite().all()
    assert folded(cache) and all(each.isfinite().all() for state in stored(cache.memory) for each in state.values())


@pytest.mark.parametrize("interruption", [KeyboardInterrupt, RuntimeError])
def test_a_cache_interrupted_between_layers_refuses_further_use(model, interruption, tmp_path):
    def interrupt(module, inputs):
        raise interruption

    ids = random_ids(300)
    stock, cache = logits_of(model, ids), tieredkv.attach(model, SPEC)
    logits_of(model, ids, cache)
    hook = model.model.layers[1].register_forward_pre_hook(interrupt)
    with pytest.raises(interruption):
        logits_of(model, ids, cache)
    hook.remove()
    for use in (lambda: logits_of(model, ids, cache), cache.fork, lambda: cache.save(tmp_path / "state")):
        with pytest.raises(tieredkv.StateError, match="interrupted"):
            use()
    assert torch.equal(logits_of(model, ids), stock)


@pytest.mark.parametrize(
    ("inputs", "error", "message"),
    [
        ({"input_ids": random_ids(5, rows=2)}, tieredkv.InputError, "batch of 1"),
        ({"input_ids": random_ids(5)[0]}, tieredkv.InputError, "must be a batch"),
        ({"attention_mask": torch.ones(1, 1, 5, 305)}, tieredkv.InputError, "padding mask"),
        ({"attention_mask": torch.ones(1, 4)}, tieredkv.InputError, "covers the input"),
        ({"output_attentions": True}, tieredkv.UnsupportedError, "output_attentions"),
        ({"input_ids": torch.tensor([[9999]])}, IndexError, "out of range"),
    ],
)
def test_refused_input_leaves_the_cache_whole(model, inputs, error, message):
    cache = tieredkv.attach(model, SPEC)
    logits_of(model, random_ids(300), cache)
    twin = cache.fork()
    with pytest.raises(error, match=message):
        model(**{"input_ids": random_ids(5)} | inputs, **cache_argument(model, cache))
    assert torch.equal(logits_of(model, random_ids(40), cache), logits_of(model, random_ids(40), twin))


@pytest.mark.parametrize("spec", ["exact", *BOUNDED])
def test_a_fork_is_independent(model, spec):
    cache, ids = tieredkv.attach(model, spec), random_ids(100, seed=1)
    with torch.inference_mode():
        logits_of(model, random_ids(300), cache)
        first, second = cache.fork(), copy.deepcopy(cache)
    expected = logits_of(model, ids, cache)
    assert first.tokens_seen == 300
    assert torch.equal(logits_of(model, ids, first), expected)
    second.memory.use_kernels = False
    assert divergence(expected, logits_of(model, ids, second)) < 1e-5


@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize("keyword", ["cache", "past_key_values"])
def test_both_spellings_reach_the_cache(model, keyword):
    cache = tieredkv.attach(model, SPEC)
    model(random_ids(9), **{keyword: cache})
    model.generate(random_ids(3, seed=1), max_new_tokens=2, **{keyword: cache})
    assert cache.tokens_seen == 13


def test_embeddings_and_hidden_states_are_as_from_the_stock_model(model):
    embeddings = model.get_input_embeddings()(random_ids(600))
    stock = model(inputs_embeds=embeddings, output_hidden_states=True)
    for hidden in (True, False):
        cache = cache_argument(model, tieredkv.attach(model, "exact"))
        got = model(inputs_embeds=embeddings, output_hidden_states=hidden, **cache)
        torch.testing.assert_close(got.logits, stock.logits, atol=1e-3, rtol=0)
        torch.testing.assert_close(got.hidden_states, stock.hidden_states if hidden else None, atol=1e-3, rtol=1e-3)


def test_gradients_are_right_in_training_and_refused_on_the_kernels(model):
    ids, weight = random_ids(60), model.model.layers[0].self_attn.k_proj.weight

    def gradient(**cache):
        return torch.autograd.grad(model(ids, labels=ids, **cache).loss, weight)[0]

    with pytest.raises(tieredkv.UnsupportedError, match=r"model.train\(\)"):
        gradient(**cache_argument(model, tieredkv.attach(model, SPEC)))
    model.train()
    torch.testing.assert_close(gradient(**cache_argument(model, tieredkv.attach(model, SPEC))), gradient())


def test_each_layers_state_lives_with_its_layer(model):
    """The meta device stands in for a second GPU."""

    def to_meta(module, args, kwargs):
        def move(item):
            return tuple(map(move, item)) if type(item) is tuple else item.to("meta") if torch.is_tensor(item) else item

        return move(args), {name: move(item) for name, item in kwargs.items()}

    cache = tieredkv.attach(model, SPEC)
    for module in (model.model.layers[1], model.model.norm):
        module.to("meta").register_forward_pre_hook(to_meta, with_kwargs=True)
    with torch.no_grad():
        model.model(random_ids(300), **cache_argument(model, cache))
    whole = tieredkv.attach(tiny_model(), SPEC)
    assert [arena.data.device.type for arena in cache.memory.rows[0].arenas] == ["cpu", "meta"]
    assert cache.nbytes <= whole.memory.row_bytes


@pytest.mark.parametrize("offloaded", ["model.layers.1", "model.embed_tokens"])
def test_a_model_with_parts_offloaded_by_device_map_shares_states_with_a_whole_one(model, offloaded, tmp_path):
    model.save_pretrained(tmp_path / "model")
    parts = ["embed_tokens", "layers.0", "layers.1", "norm", "rotary_emb"]
    devices = dict.fromkeys(["lm_head", *(f"model.{part}" for part in parts)], "cpu")
    spread = transformers.AutoModelForCausalLM.from_pretrained(
        tmp_path / "model", device_map=devices | {offloaded: "disk"}, offload_folder=tmp_path / "offload"
    )
    assert hf.calibrate(spread) == hf.calibrate(model)
    cache, ids = tieredkv.attach(spread, SPEC), random_ids(300)
    logits_of(spread, ids, cache)
    cache.save(tmp_path / "state")
    expected = logits_of(model, ids, tieredkv.load(model, tmp_path / "state"))
    torch.testing.assert_close(logits_of(spread, ids, cache), expected)
