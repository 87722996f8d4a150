"""What the GPU's benchmarks share. Like them, it needs neither transformers nor an installed tieredkv."""

import argparse
import os
import warnings
from dataclasses import replace

import records
import torch

from tieredkv.memory import program
from tieredkv.memory.layout import LayerShape, Rotary
from tieredkv.memory.memory import Memory
from tieredkv.memory.policies.head_budgets import Calibration
from tieredkv.memory.spec import parse
from tieredkv.memory.step import Projections
from tieredkv.torch import kernels
from tieredkv.torch.arena import numpy_dtype, torch_dtype
from tieredkv.torch.batch import Batch

PACKAGES = ("torch", "triton", "numpy")
NO_GPU = "This needs an NVIDIA GPU and a CUDA build of torch, and torch sees no GPU."


def make_parser(description):
    """The defaults are the shapes of Llama 3.1 8B."""
    parser = argparse.ArgumentParser(description=description, formatter_class=argparse.ArgumentDefaultsHelpFormatter)
    parser.add_argument("--tokens", type=int, default=32768, help="that each row has read")
    parser.add_argument("--batch", type=int, default=64, help="rows")
    parser.add_argument("--heads", type=int, default=8, help="KV heads")
    parser.add_argument("--group", type=int, default=4, help="queries for each")
    parser.add_argument("--width", type=int, default=128, help="of a head")
    parser.add_argument("--repeats", type=int, default=48, help="of what is timed")
    parser.add_argument(
        "--device", choices=["cuda", "cpu"], default="cuda", help="cpu rehearses in Triton's interpreter"
    )
    records.add_option(parser)
    return parser


def start(benchmark, args):
    """Gives the recorder, and the shape of a layer."""
    if args.device == "cpu":
        use_interpreter()
    elif not torch.cuda.is_available():
        raise SystemExit(NO_GPU)
    warnings.filterwarnings("error", "tieredkv runs on its slower")  # the reference must not be timed in their place
    torch.manual_seed(0)
    rotary = Rotary(tuple((500_000.0 ** -(torch.arange(0, args.width, 2) / args.width)).tolist()))
    shape = LayerShape(args.heads, args.group, args.width, numpy_dtype(torch.bfloat16), rotary, trained_length=131072)
    return records.Recorder(benchmark, args, PACKAGES), shape


def use_interpreter():
    """From now on this process runs the Triton kernels on the CPU. Triton must not have been imported."""
    os.environ["TRITON_INTERPRET"] = "1"
    import triton.language as tl
    from triton.runtime import interpreter

    from tieredkv.torch.triton import launch

    kernels.kernels_for = lambda device: launch
    # It patches the whole language again at each call of a helper, which takes most of its time.
    interpreter.InterpretedFunction.__call__ = lambda self, *args, **kwargs: self.rewrite()(*args, **kwargs)
    interpreter._patch_lang(tl.sum.fn)
    # Triton 3.5 takes a loop's bound in a way that NumPy 2.4 refuses.
    tl.tensor.__index__ = lambda self: int(self.handle.data.item())
    interpreter._patch_lang_tensor = lambda *_: None
    builder = interpreter.interpreter_builder
    builder.options = replace(builder.options, sanitize_overflow=False)  # its checks are computed, then ignored


def drawn(shape, tokens, device):
    sizes = [(tokens, heads, shape.width) for heads in (shape.heads * shape.group, shape.heads, shape.heads)]
    return Projections(
        *(torch.randn(size, dtype=torch_dtype(shape.dtype), device=device) for size in sizes), shape.width**-0.5
    )


def step(memory, inputs):
    """The rows take equal shares of `inputs`, in every layer. Gives the last layer's output."""
    rows = len(memory.rows) or 1
    batch = Batch.of(memory, torch.zeros(rows, len(inputs.keys) // rows, dtype=torch.long))
    for layer in range(len(memory.shapes)):
        out = batch.attend(layer, inputs)
    batch.finish()
    return out


def filled(spec, shape, tokens, device):
    """One row of one layer, which has read random tokens. Three heads in eight are retrieval heads."""
    policy = parse(spec)
    scores = [[float(head < 3 * shape.heads / 8) for head in range(shape.heads)]]
    memory = Memory(policy, (shape,), policy.head_budgets((shape,), Calibration(lambda: scores)))
    if not kernels.runs_on(program.program_of(0, memory.plans), device):
        raise SystemExit(f"{spec} does not run on the Triton kernels here; see docs/models.md")
    memory.use_kernels = device == "cuda"  # the interpreter would take minutes
    step(memory, drawn(shape, tokens, device))
    return memory
