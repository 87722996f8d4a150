"""How near the GPU's read comes to the bandwidth of a copy, when a batch decodes one token with full memories."""

import argparse
import sys
from statistics import median
from unittest.mock import patch

import torch

from tieredkv.engine.memory import Memory
from tieredkv.kernels.convention import Projections
from tieredkv.policies.head_budgets import Calibration
from tieredkv.spec import parse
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
    scores = [[float(head < 3 * shape.heads // 8) for head in range(shape.heads)]]
    memory = Memory(policy, (shape,), policy.head_budgets((shape,), Calibration(lambda: scores)))

    def inputs(rows, columns):
        sizes = [
            (rows * columns, heads, shape.width) for heads in (shape.heads * shape.group, shape.heads, shape.heads)
        ]
        return Projections(*(torch.randn(size, dtype=shape.dtype, device=device) for size in sizes), shape.width**-0.5)

    batch = memory.begin(torch.zeros(1, tokens, dtype=torch.long))
    batch.attend(0, inputs(1, tokens))
    batch.finish()
    memory.select([0] * rows)
    return memory, inputs(rows, 1)


def read_bytes(memory):
    """Only what the read must fetch: keys and values in use, and the bank's biases and, if it needs them, ages."""
    total = 0
    for row in memory.rows:
        (arena,), position = row.arenas, row.history.length
        for index, group in enumerate(arena.table.groups):
            layout, stored = group.layout, arena.fields(index)
            exact, used = min(position, layout.pins + layout.ring + position % layout.block), layout.bank_used(position)
            counts = {"keys": exact, "values": exact, "age": used * layout.reindex}
            counts |= dict.fromkeys(("bank_keys", "bank_values", "bias"), used)
            total += sum(stored[name][:, :count].nbytes for name, count in counts.items())
    return total


def step_launches(memory, inputs):
    """Takes one step, and returns its launches."""
    from tieredkv.kernels.gpu.launch import Launch

    with patch.object(Launch, "run", autospec=True, side_effect=Launch.run) as run:
        memory.begin(torch.zeros(len(memory.rows), 1, dtype=torch.long)).attend(0, inputs)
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
        # `finish` joins the splits, so it is part of the read. Repeating it spoils only statistics.
        reads = [each for each in step_launches(memory, inputs) if each.kernel.__name__ in ("attend_split", "finish")]
        if not reads:
            raise SystemExit(f"{spec} does not run on the Triton kernels here; see docs/gpu.md")
        taken = seconds(lambda reads=reads: [each.run() for each in reads], flush)
        print(f"{spec}: {size / 1e6:,.0f} MB in {taken * 1e6:,.0f} µs")
        met.append(verdict("share of the copy's bandwidth", size / taken / bandwidth, at_least=TARGET))
    return all(met)


if __name__ == "__main__":
    sys.exit(not main())
