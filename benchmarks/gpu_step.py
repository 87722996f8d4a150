"""A decode step of the engine over all layers, beside PyTorch's attention over full caches. No weights take part."""

import time
from collections import Counter
from functools import partial
from statistics import mean

import gpu_common
import torch
import torch.nn.functional as F

from tieredkv.memory.memory import Memory
from tieredkv.memory.policies.head_budgets import HeadBudgets
from tieredkv.memory.row import Row
from tieredkv.torch.arena import TensorArena, torch_dtype

FREE_SHARE = 0.9  # of the device's free memory, for the full caches
PROFILED = 16  # steps, at most


def stacked(one, layers, rows, device):
    """A memory in which every layer is a copy of `one`, so that only one layer has to read the whole text.

    Each row is a token ahead of the one before, within a block. So, as in a server, a few rows fold at every step.
    """
    (shape,), (source,) = one.shapes, one.rows
    memory = Memory(one.policy, one.shapes * layers, one.budgets and HeadBudgets(one.budgets.layers * layers))
    for _ in range(min(rows, one.plans[0][0].layout.block)):
        row = Row(memory.plans, source.history, source.columns_seen)
        row.make_room(row.history.length, partial(TensorArena.on, torch.device(device)))
        for program, arena in set(row.shards.values()):
            for groups in program.groups.values():
                for group, target in enumerate(groups):
                    for name, field in source.arenas[0].fields(group).items():
                        arena.field(target, name)[:, : field.shape[1]] = field
        memory.rows.append(row)
        gpu_common.step(one, gpu_common.drawn(shape, 1, device))
    memory.select([row % len(memory.rows) for row in range(rows)])
    return memory


def timed(rows, step, args):
    """The host's time ends when it has queued a step's work, and the step's time when the device has done it."""
    wait = torch.get_device_module(args.device).synchronize
    if not step().isfinite().all():  # it also warms up
        raise SystemExit("attention gave NaN or infinity")
    host, whole = [], []
    for _ in range(args.repeats):
        wait()
        start = time.perf_counter()
        step()
        host.append(time.perf_counter() - start)
        wait()
        whole.append(time.perf_counter() - start)
    means = {"tokens a second": rows / mean(whole), "step, ms": 1000 * mean(whole), "host, ms": 1000 * mean(host)}
    return {"rows": rows} | means | {"seconds": whole, "host's seconds": host}


def by_kernel(step, args):
    """The time for which the device works in a step, without its waits for the host."""
    steps, spent = min(PROFILED, args.repeats), Counter()
    with torch.profiler.profile() as profile:
        for _ in range(steps):
            step()
        torch.get_device_module(args.device).synchronize()
    for event in profile.events():
        if event.device_type.name == args.device.upper():
            spent[event.name[:100]] += event.time_range.elapsed_us() / 1000 / steps
    if not spent:
        raise SystemExit("torch's profiler saw no work on the device")
    return {"device, ms": spent.total(), "by kernel, ms": dict(spent.most_common())}


def ours(one, args, reorders=False):
    """The rows, and their step. When requests come and go, as `reorders` mimics, the tables of jobs are made again."""
    memory = stacked(one.fork(), args.layers, args.batch, args.device)
    inputs = gpu_common.drawn(memory.shapes[0], args.batch, args.device)

    def step():
        if reorders:
            memory.rows.append(memory.rows.pop(0))
        return gpu_common.step(memory, inputs)

    return args.batch, step


def full_caches(shape, args):
    """The rows that fit, and their step. It stores the new token, but rotates nothing and follows no page table."""
    rows = args.batch
    if args.device == "cuda":
        torch.cuda.empty_cache()
        fitting = FREE_SHARE * torch.cuda.mem_get_info()[0] // (args.layers * args.tokens * shape.token_bytes)
        rows = max(1, min(rows, int(fitting)))
    size, inputs = (2, rows, shape.heads, args.tokens, shape.width), gpu_common.drawn(shape, rows, args.device)
    caches = [torch.randn(size, dtype=torch_dtype(shape.dtype), device=args.device) for _ in range(args.layers)]
    queries = inputs.queries.unflatten(1, (shape.heads, shape.group))  # as tokens of their KV head, which is read once

    def step():
        for keys, values in caches:
            keys[:, :, -1], values[:, :, -1] = inputs.keys, inputs.values
            out = F.scaled_dot_product_attention(queries, keys, values)
        return out

    return rows, step


@torch.no_grad()
def main(argv=None):
    parser = gpu_common.make_parser(__doc__)
    parser.add_argument("--memory", default="adaptive:budget=1024", help="the memory under test")
    parser.add_argument("--layers", type=int, default=32)
    args = parser.parse_args(argv)
    recorder, shape = gpu_common.start("gpu_step", args)

    def save(part, figures):
        recorder.save(part, figures, quietly=True)
        print(f"{part}:", "; ".join(f"{name} {each:,.1f}" for name, each in figures.items() if type(each) is float))
        return figures

    one = gpu_common.filled(args.memory, shape, args.tokens, args.device)
    mine = save(args.memory, timed(*ours(one, args), args))
    save(f"{args.memory} | rows reordered at each step", timed(*ours(one, args, reorders=True), args))
    full = save("full caches", timed(*full_caches(shape, args), args))
    ratio = mine["tokens a second"] / full["tokens a second"]
    print(f"With {mine['rows']} rows against {full['rows']}, {ratio:.1f} times the tokens a second")
    # Last, since the profiler can leave later launches slower.
    save(f"{args.memory} | profile", by_kernel(ours(one, args)[1], args))


if __name__ == "__main__":
    main()
