"""Their first use holds the Triton kernels to the reference: on a GPU if there is one, else in the interpreter."""

import sys
import warnings
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack
from multiprocessing import get_context
from unittest.mock import patch

import pytest
import torch

from tests.kernels.test_gpu import DEVICE, SMALL, drawn, prepared, start_worker
from tests.layers import Layer, stored
from tieredkv.torch import trial

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="Triton is built only for Linux")


@pytest.fixture(scope="module")
def run():
    with ProcessPoolExecutor(1, get_context("spawn"), start_worker) as worker:
        yield lambda function, *args, **kwargs: worker.submit(function, *args, **kwargs).result()


def sound(launch, run):
    run(launch)


def first_use(fault=sound, capturing=False, **shape):
    """Two steps, the first of which folds -> the warnings, the number of trials, and whether kernels took the steps."""
    from tieredkv.torch.triton import launch

    plain, fast = (prepared(SMALL, [175], heads=1, group=1, retrieval=(), **shape) for _ in range(2))
    fast.memory.use_kernels, run, random_state = True, launch.Launch.run, torch.get_rng_state()
    with ExitStack() as stack, torch.no_grad():
        stack.enter_context(patch.multiple(trial, DEVICE_TYPES={DEVICE}, _passed=set(), _failed=set()))
        stack.enter_context(patch.object(launch.Launch, "run", lambda self: fault(self, run)))
        stack.enter_context(
            patch.multiple(torch.cuda, is_initialized=lambda: True, is_current_stream_capturing=lambda: capturing)
        )
        trials = stack.enter_context(patch.object(trial, "_fault", side_effect=trial._fault))
        attend = stack.enter_context(patch.object(launch, "attend", side_effect=launch.attend))
        caught = stack.enter_context(warnings.catch_warnings(record=True, action="always", category=UserWarning))
        for seed in (1, 2):
            inputs = drawn(plain, 1, 1, seed)
            torch.testing.assert_close(fast.feed(*inputs), plain.feed(*inputs), atol=2e-2, rtol=0)
    assert torch.equal(torch.get_rng_state(), random_state)
    arena = fast.memory.rows[0].arenas[0].data
    used_kernels = any(call.args[0][0].arena is arena for call in attend.call_args_list)
    if not used_kernels:
        torch.testing.assert_close(stored(fast.memory), stored(plain.memory), atol=0, rtol=0)
    return [str(each.message) for each in caught if each.category is UserWarning], trials.call_count, used_kernels


@pytest.mark.parametrize("shape", [{}, {"dtype": torch.bfloat16, "softcap": 2.0, "sink_logits": True}])
def test_sound_kernels_are_tried_once_and_then_used(run, shape):
    assert run(first_use, **shape) == ([], 1, True)


def scales_queries_wrongly(launch, run):
    arguments = (1.05 * each if isinstance(each, float) else each for each in launch.arguments)
    run(launch._replace(arguments=tuple(arguments)))


def never_merges(launch, run):
    if launch.kernel.__name__ != "merge":
        run(launch)


def cannot_compile_a_fold(launch, run):
    if launch.kernel.__name__ == "admit":
        raise RuntimeError("at 12:8:\n  def admit(\nout of resource: shared memory")
    run(launch)


@pytest.mark.parametrize(
    ("fault", "words"),
    [
        (scales_queries_wrongly, "attend differently"),
        (never_merges, "fold tokens differently"),
        (cannot_compile_a_fold, "failed to compile or launch (RuntimeError: out of resource: shared memory)"),
    ],
)
def test_wrong_kernels_give_way_to_the_reference_with_one_line(run, fault, words):
    (warning,), trials, used_kernels = run(first_use, fault)
    assert words in warning and "\n" not in warning and trials == 1 and not used_kernels


def test_nothing_is_tried_or_trusted_while_a_graph_is_captured(run):
    assert run(first_use, capturing=True) == ([], 0, False)


def test_the_number_of_pins_makes_no_new_variant():
    plans = (Layer(f"adaptive:budget=512,pins={pins}").memory.plans[0][0] for pins in (10, 50, 200))
    assert len({trial._small(plan.packed)[1] for plan in plans}) == 1
