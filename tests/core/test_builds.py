"""Each build of the core passes the kernels' tests: under the sanitisers, and for Arm under an emulator.

`make test-core` builds what these need, and runs them.
"""

from pathlib import Path

import pytest
import torch

from tests.core.driver import Driver, KeptLayer
from tests.kernels import test_cpu, test_whole_step
from tests.kernels.test_16_bits import *  # noqa: F403 (its tests run here again)
from tests.kernels.test_16_bits import EACH_RULE, banked, inputs_for, layer_of
from tests.kernels.test_weights import (  # noqa: F401
    test_a_bad_number_spoils_its_own_token_or_output_and_no_other,
    test_the_error_is_small_beside_the_lengths_of_the_rows,
)
from tests.layers import stored
from tieredkv import native
from tieredkv.memory.program import program_of
from tieredkv.native import library
from tieredkv.torch import cpu

SANITISED, ARM = (Path(__file__).parents[2] / "build" / name for name in ("sanitised", "arm"))
COMMANDS = {
    **{f"sanitised-{name}": [SANITISED / "driver", SANITISED / f"core-{name}.so"] for name in ("avx2", "wide")},
    "neon": ["qemu-aarch64", "-L", "/usr/aarch64-linux-gnu", ARM / "driver", ARM / "core-neon.so"],
    # The installed builds that `make test` does not load. The sanitiser sees only their copies and allocations.
    **{name: [SANITISED / "driver", library.path_of(name)] for name in library.USABLE if name != library.BUILD},
}


@pytest.fixture(autouse=True, params=COMMANDS)
def core(request, monkeypatch):
    """The driver takes the place of the core that Python has loaded."""
    driver = Driver(COMMANDS[request.param])
    program_of.cache_clear()
    monkeypatch.setattr(native, "Layer", KeptLayer)
    monkeypatch.setattr(cpu, "attend", driver.attend)
    monkeypatch.setattr(cpu, "repack", driver.repack)
    yield driver
    driver.close()


@pytest.mark.parametrize(("spec", "shape"), list(zip(test_cpu.SPECS, [*test_cpu.SHAPES] * 2, strict=False)))
def test_every_policy_in_float32(spec, shape):
    test_cpu.test_kernels_read_and_choose_as_the_reference_does(spec, shape)


def test_scorers_and_a_repack_in_several_stretches():
    test_whole_step.test_the_core_repacks_as_the_reference_does(1600, "8/4", torch.float16)


def test_threads_change_no_result(core):
    """Banks of several splits, so that the threads share each head's work."""
    results = []
    for core.threads in (1, 5):
        layer = banked([(rule, 800) for rule, _ in EACH_RULE[::2]], group=2)
        out = layer.feed(*inputs_for(layer, 900), [890, 6, 1, 1, 1, 1])
        results.append((out, layer.memory.rows[0].arenas[0].data))
    assert all(map(torch.equal, *results))


@pytest.mark.parametrize(
    "make",
    [
        banked,
        lambda: banked(bits="4", width=22, dtype=torch.float32, window=300),
        lambda: layer_of("adaptive:budget=100,bits=16,heads=uniform"),
        lambda: layer_of("tiered:e=5,m=24,nerode=7,probes=3,rope=reindex"),
    ],
    ids=["integers", "floats", "rotated keys", "clusters"],
)
def test_no_number_in_an_arena_becomes_a_bad_index(make):
    layer, generator = make(), torch.Generator().manual_seed(0)

    def spoil():
        for fields in stored(layer.memory):
            for name, field in fields.items():
                if name != "events" and field.numel():
                    field.view(torch.uint8).random_(generator=generator)

    layer.feed(*inputs_for(layer, 60))
    for tokens in (300, 1, 3, 32, 50):  # the first of them repacks
        spoil()
        before = sum(layer.counts.values())
        layer.feed(*inputs_for(layer, tokens))
        assert tokens < 32 or sum(layer.counts.values()) > before
