"""The plugin's division of a memory and its steps over pages, which need no vLLM."""

from dataclasses import dataclass, replace
from itertools import pairwise

import pytest
import torch

from tests.layers import rotary
from tieredkv.memory.architecture import Architecture
from tieredkv.memory.formats import DTYPES
from tieredkv.memory.layout import UNLIMITED, LayerShape
from tieredkv.memory.memory import Memory
from tieredkv.memory.policies.budgeted import BudgetedPolicy
from tieredkv.memory.policies.head_budgets import Calibration
from tieredkv.memory.policies.scorer import HIGHEST, LEVELS, LOWEST, Scorer
from tieredkv.memory.spec import parse
from tieredkv.memory.step import Projections
from tieredkv.runtimes.vllm.blueprint import MOST_RESERVE, Blueprint, resolve
from tieredkv.runtimes.vllm.pages import Pager, Request
from tieredkv.runtimes.vllm.parts import Part, Parts, Place
from tieredkv.torch.batch import Batch

SHAPES = 4 * (LayerShape(2, 4, 16, DTYPES["float32"], rotary(), 1024),)


def uneven_scorer(heads, width=16):
    """Each head has a linear scorer of its own, and wants another share of the text."""
    generator, means = torch.Generator().manual_seed(0), torch.linspace(-9, 0, heads)[torch.arange(heads) * 3 % heads]
    weights = torch.randn(heads, 2 * width, 1, generator=generator) / 4
    shares = 1 - torch.distributions.Normal(means[:, None], 2).cdf(torch.linspace(LOWEST, HIGHEST, LEVELS))
    return Scorer(*(each.numpy() for each in (weights, means[:, None], torch.zeros(heads, 0), shares))).serialised()


@dataclass(frozen=True)
class ByLayer(BudgetedPolicy):
    name = "by-layer"

    def score(self, slots, layer):
        return slots.keys[..., layer]


def memory_of(policy, shapes=SHAPES):
    calibration = Calibration(lambda: [[0.9, 0.0], [0.8, 0.0], [0.0, 0.0], [0.0, 0.0]], uneven_scorer(8))
    return Memory(policy, shapes, policy.head_budgets(shapes, calibration))


def blueprint_of(spec, trained=1024, pool_bytes=1 << 30, length=1_000_000, windows=4 * (UNLIMITED,)):
    shapes = tuple(replace(SHAPES[0], trained_length=trained, window=window) for window in windows)
    architecture, policy, reserve = Architecture("tiny", "", shapes, False), parse(spec), None
    if spec == "adaptive":
        policy, reserve = resolve(policy, architecture, pool_bytes, length)
    return Blueprint(architecture, str(policy), memory_of(policy, shapes).budgets, 0, reserve)


def pins_of(part):
    return part.plans[0][0].layout.pins


@pytest.mark.parametrize(
    ("policy", "stages", "ranks"),
    [(parse("adaptive:budget=128"), *each) for each in ((1, 1), (2, 2))]
    + [(parse("sink:4,60"), 2, 4), (ByLayer(budget=80), 2, 1)],
)
@pytest.mark.parametrize("pauses_at_the_repack", [False, True])
@torch.no_grad()
def test_the_parts_in_their_pages_give_what_the_whole_memory_gives(policy, stages, ranks, pauses_at_the_repack):
    memory, generator = memory_of(policy), torch.Generator().manual_seed(1)
    if policy.name == "adaptive":
        assert len({slots for layer in memory.budgets.layers for _, slots in layer}) > 2 and memory.budgets.learned
    pause = min(memory.plans[0][0].repack_at, 120) - (not pauses_at_the_repack)
    edges = [0, 1, 40, pause, pause + 1 + 9 * (not pauses_at_the_repack), 300, 301, 302, 400]
    queries, keys, values = (torch.randn(4, 400, heads, 16, generator=generator) for heads in (8, 2, 2))
    expected, got = torch.empty_like(queries), torch.empty_like(queries)
    for span in map(slice, edges, edges[1:]):
        batch = Batch.of(memory, [torch.zeros(span.stop - span.start)])
        for layer in range(4):
            inputs = Projections(queries[layer, span], keys[layer, span], values[layer, span], 0.25)
            expected[layer, span] = batch.attend(layer, inputs)
        batch.finish()

    for stage, rank in ((stage, rank) for stage in range(stages) for rank in range(ranks)):
        place = Place(layers := range(4 * stage // stages, 4 * (stage + 1) // stages), rank, ranks)
        part, heads = Part(memory, place), list(place.heads(SHAPES[0]))
        pager, asking = Pager(part.shapes), slice(8 * rank // ranks, 8 * (rank + 1) // ranks)
        pager.parts[0] = part
        pages = torch.randint(256, (len(edges), -(-part.nbytes // 64) * 64), dtype=torch.uint8)  # as others left them
        for number, (start, end) in enumerate(pairwise(edges)):
            request = Request(0, start, end - start, page=(number + 1) // 2, source=number // 2)
            before = pages[request.source].clone()
            for local, layer in enumerate(layers):
                given = queries[layer, start:end, asking], *(x[layer, start:end, heads] for x in (keys, values))
                padded = [torch.cat([each, torch.full_like(each[:1], torch.nan)]) for each in given]
                pager.attend(local, [request], pages, Projections(*padded, 0.25), out := torch.empty_like(padded[0]))
                got[layer, start:end, asking] = out[:-1]
                assert not out[-1].any()
            assert torch.equal(pages[request.source], before) == (request.source != request.page)
    torch.testing.assert_close(got, expected, atol=1e-4, rtol=0)


def test_the_parts_hold_what_the_whole_does():
    memory = memory_of(parse("adaptive:budget=128"))
    parts = [Part(memory, Place(range(first, first + 2), rank, 2)) for first in (0, 2) for rank in (0, 1)]
    whole = Part(memory, Place(range(4)))
    assert whole.nbytes == memory.row_bytes == max(whole.opening.table.nbytes, whole.packed.table.nbytes)
    assert sum(part.packed.table.nbytes for part in parts) == whole.packed.table.nbytes


@pytest.mark.parametrize(
    "spec", ["adaptive:budget=256", "adaptive:budget=256,heads=retrieval", "sink:4,252", "adaptive"]
)
def test_all_workers_pin_alike_within_one_size_of_page(spec):
    places = [Place(layers, rank, 2) for layers in (range(1), range(1, 4)) for rank in (0, 1)]
    blueprint = blueprint_of(spec, trained=512)
    workers = [Parts(blueprint, places, place) for place in places]
    ((page_bytes, most),) = {(worker.page_bytes, worker.most_pins) for worker in workers}
    assert most > 200
    for tokens in [*range(5, most, 23), most, most + 1]:
        parts = [worker.part_for(tokens) for worker in workers]
        assert {pins_of(part) for part in parts} == {tokens if tokens <= most else most // 2}
        assert max(part.nbytes for part in parts) <= page_bytes


def test_where_one_workers_part_would_not_fit_its_page_all_pin_a_little_less():
    places = [Place(layers, rank, 2) for layers in (range(2), range(2, 4)) for rank in (0, 1)]
    blueprint = blueprint_of("adaptive:budget=300,heads=retrieval", trained=700, windows=2 * (400, UNLIMITED))
    workers, shares = [Parts(blueprint, places, place) for place in places], []
    for tokens in range(7, workers[0].most_pins, 7):
        parts = [worker.part_for(tokens) for worker in workers]
        (pins,) = {pins_of(part) for part in parts}
        assert max(part.nbytes for part in parts) <= workers[0].page_bytes
        shares.append(pins / tokens)
    assert 0.5 < min(shares) < 1


def test_pins_come_out_of_a_budget_that_the_user_gave():
    parts = Parts(blueprint_of("adaptive:budget=256"), [Place(range(4))], Place(range(4)))
    assert parts.reserve == 0 and parts.page_bytes <= 1.01 * 256 * 1024  # a token takes 1,024 bytes
    # With no pins this one leaves some of its budget unused, since a bank is no longer than the model's window.
    sliding = blueprint_of("adaptive:budget=300,heads=retrieval", windows=4 * (400,))
    assert Parts(sliding, [Place(range(4))], Place(range(4))).most_pins > 250


@pytest.mark.parametrize(
    ("trained", "pool_bytes", "length", "exact", "on_top"),
    [
        (131_072, 1 << 30, 1_000_000, 4096, MOST_RESERVE),
        (8192, 1 << 30, 8192, 4096, 4096),  # a whole request is exact
        (131_072, 1 << 30, 1000, 1000, 0),
        (131_072, 40 << 20, 1_000_000, 4096, 5000),  # four requests must fit
        (131_072, 16 << 20, 1_000_000, 2048, 1500),
    ],
)
def test_auto_has_a_reserve_for_pins_as_far_as_the_lengths_and_the_pool_allow(
    trained, pool_bytes, length, exact, on_top
):
    blueprint = blueprint_of("adaptive", trained, pool_bytes, length)
    parts = Parts(blueprint, [Place(range(4))], Place(range(4)))
    assert on_top <= parts.reserve <= 1.25 * on_top and 4 * parts.page_bytes <= 1.001 * pool_bytes
    assert exact <= blueprint.memory().exact_tokens < 1.2 * exact
    assert blueprint.memory(on_top).exact_tokens >= on_top + exact
    # Past the reserve they are still pinned, and take from the exact tokens. A row never grows out of its page.
    longer = parts.part_for(tokens := min(parts.reserve + exact // 2, trained - 32))
    assert pins_of(longer) == tokens and longer.nbytes <= parts.page_bytes and longer.opening.room > length
