"""How near the GPU's read comes to the bandwidth of a copy, when a batch decodes one token with full memories."""

import argparse
import sys
from statistics import median
from unittest.mock import patch

import torch

from tieredkv.engine.memory import Memory
from tieredkv.spec import parse
from tieredkv.state.call import Projections
from tieredkv.state.layout import LayerShape
from tieredkv.state.rotary import Rotary

TARGET = 0.6
GIB = 1 << 30


def seconds(work, flush):
    """The median on the device. Clearing `flush` empties its cache, and keeps it busy while the host launches."""
    times = []
    for _ in range(50):
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        flush.zero_()
        start.record()
        work()
        end.record()
        end.synchronize()
        times.append(start.elapsed_time(end) / 1000)
    return median(times)


def filled(spec, shape, tokens, rows, device):
    """One layer's memory, with three heads in eight as retrieval heads, and a step's inputs."""
    policy = parse(spec)
    retrieval = (tuple(range(3 * shape.heads // 8)),) if getattr(policy, "heads", None) == "calibrated" else None
    memory = Memory(policy, (shape,), policy.allot((shape,), retrieval))

    def inputs(rows, columns):
        sizes = [(rows, heads, columns, shape.width) for heads in (shape.heads * shape.group, shape.heads, shape.heads)]
        return Projections(*(torch.randn(size, dtype=shape.dtype, device=device) for size in sizes), shape.width**-0.5)

    call = memory.begin(torch.ones(1, tokens, dtype=torch.bool))
    memory.step(0, call, inputs(1, tokens))
    memory.finish(call, torch.zeros(1, tokens, dtype=torch.long))
    memory.select([0] * rows)
    return memory, inputs(rows, 1)


def read_bytes(memory):
    """Only what the read must fetch: keys and values in use, and the bank's biases and, if it needs them, ages."""
    total = 0
    for row in memory.rows:
        for opening, state in zip(memory.plans[0], row.states[0], strict=True):
            position = row.history.length
            layout = opening.after(position).layout
            exact, used = min(position, layout.pins + layout.ring + position % layout.block), layout.bank_used(position)
            tensors = (
                state.keys[:, :exact],
                state.values[:, :exact],
                state.bank_keys[:, :used],
                state.bank_values[:, :used],
            )
            total += sum(tensor.nbytes for tensor in (*tensors, state.bank_stats[:, : 1 + layout.reindex, :used]))
    return total


def step_launches(memory, inputs):
    """Takes one step, and returns its launches."""
    from tieredkv.kernels.gpu.launch import Launch

    with patch.object(Launch, "run", autospec=True, side_effect=Launch.run) as run:
        memory.step(0, memory.begin(torch.ones(len(memory.rows), 1, dtype=torch.bool)), inputs)
    return [call.args[0] for call in run.call_args_list]


@torch.no_grad()
def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter)
    memories = ["adaptive:budget=4096", "adaptive:budget=4096,bits=16,heads=uniform", "sink:4,4092"]
    parser.add_argument("--memories", nargs="+", default=memories, help="the memories under test")
    parser.add_argument("--tokens", type=int, default=32768, help="read beforehand, to fill them")
    parser.add_argument("--batch", type=int, default=32, help="rows")
    parser.add_argument("--heads", type=int, default=8, help="KV heads")
    parser.add_argument("--group", type=int, default=4, help="queries for each")
    parser.add_argument("--width", type=int, default=128, help="of a head")
    args = parser.parse_args(argv)
    if not torch.cuda.is_available():
        raise SystemExit("This benchmark needs an NVIDIA GPU and a CUDA build of torch, and torch sees no GPU.")
    from common import print_machine, verdict  # it imports transformers, which a refusal need not wait for

    print_machine("cuda")
    source, target, flush = (torch.randint(255, (GIB,), dtype=torch.uint8, device="cuda") for _ in range(3))
    bandwidth = 2 * GIB / seconds(lambda: target.copy_(source), flush)
    print(f"A copy reads and writes {bandwidth / 1e9:,.0f} GB/s")
    rotary = Rotary(tuple((500_000.0 ** -(torch.arange(0, args.width, 2) / args.width)).tolist()))
    shape = LayerShape(args.heads, args.group, args.width, torch.bfloat16, rotary, trained_length=131072)

    met = []
    for spec in args.memories:
        memory, inputs = filled(spec, shape, args.tokens, args.batch, "cuda")
        size = read_bytes(memory)
        # `finish` joins the splits, so it is part of the read. Repeating it spoils only heat and probes.
        reads = [each for each in step_launches(memory, inputs) if each.kernel.__name__ in ("read", "finish")]
        if not reads:
            raise SystemExit(f"{spec} does not run on the Triton kernels here; see docs/gpu.md")
        taken = seconds(lambda reads=reads: [each.run() for each in reads], flush)
        print(f"{spec}: {size / 1e6:,.0f} MB in {taken * 1e6:,.0f} µs")
        met.append(verdict("share of the copy's bandwidth", size / taken / bandwidth, at_least=TARGET))
    return all(met)


if __name__ == "__main__":
    sys.exit(not main())
