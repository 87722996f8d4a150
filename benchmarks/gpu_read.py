"""How near the GPU's read comes to the bandwidth of a copy, when a batch decodes one token with full memories."""

import sys
import time
from statistics import median
from unittest.mock import patch

import gpu_common
import torch

MEMORIES = ["adaptive:budget=1024", "adaptive:budget=4096", "adaptive:budget=4096,bits=16,heads=uniform", "sink:4,4092"]


def seconds(work, flush, repeats):
    """Each time on the device. Clearing `flush` empties its cache, and keeps it busy while the host launches."""
    times = []
    for _ in range(repeats):
        flush.zero_()
        if flush.is_cuda:
            start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
            start.record()
            work()
            end.record()
            end.synchronize()
            times.append(start.elapsed_time(end) / 1000)
        else:
            start = time.perf_counter()
            work()
            times.append(time.perf_counter() - start)
    return times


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
    from tieredkv.torch.triton.launch import Launch

    with patch.object(Launch, "run", autospec=True, side_effect=Launch.run) as run:
        gpu_common.step(memory, inputs)
    return [call.args[0] for call in run.call_args_list]


@torch.no_grad()
def main(argv=None):
    parser = gpu_common.make_parser(__doc__)
    parser.add_argument("--memories", nargs="+", default=MEMORIES, help="the memories under test")
    parser.add_argument("--target", type=float, default=0.8, help="the share of the copy's bandwidth to be reached")
    args = parser.parse_args(argv)
    recorder, shape = gpu_common.start("gpu_read", args)

    size = 1 << (30 if args.device == "cuda" else 16)
    source, target, flush = (torch.randint(255, (size,), dtype=torch.uint8, device=args.device) for _ in range(3))
    times = seconds(lambda: target.copy_(source), flush, args.repeats)
    bandwidth = 2 * size / median(times)
    recorder.save("copy", {"bytes read and written": 2 * size, "seconds": times}, quietly=True)
    print(f"A copy reads and writes {bandwidth / 1e9:,.0f} GB/s")

    met = []
    for spec in args.memories:
        memory = gpu_common.filled(spec, shape, args.tokens, args.device)
        memory.select([0] * args.batch)
        memory.use_kernels, size = True, read_bytes(memory)
        launches = step_launches(memory, gpu_common.drawn(shape, args.batch, args.device))
        # `finish` joins the splits, so it is part of the read. Repeating it spoils only statistics.
        reads = [each for each in launches if each.kernel.__name__ in ("attend_split", "finish")]
        times = seconds(lambda reads=reads: [each.run() for each in reads], flush, args.repeats)
        share = size / median(times) / bandwidth
        grids = [(each.kernel.__name__, each.grid) for each in reads]
        recorder.save(spec, {"share": share, "bytes": size, "launches": grids, "seconds": times}, quietly=True)
        met.append(share >= args.target)
        print(f"{spec}: {size / 1e6:,.0f} MB in {median(times) * 1e6:,.0f} µs, {share:.0%} of the copy's", end=" ")
        print(f"(target: {args.target:.0%}) {'met' if met[-1] else 'MISSED'}")
    return all(met)


if __name__ == "__main__":
    sys.exit(not main())
