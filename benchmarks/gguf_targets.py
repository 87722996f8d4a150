"""From the figures of gguf_speed.py to its measures. A ratio lies within one part, so none can span two runs.

The targets are set for SmolLM2-135M-Instruct at Q8_0, with the default `--memory`, on two cores.
"""

from speed_contender import GGUF, PEER, PIECE

READ, KL_LENGTH, PEAK_FROM = 8192, 2048, 2048
OVER_PEER = {8192: 5, 32768: 20}


def measures(parts):
    """Each is a label, its figures by contender, and its target as the options of `verdict`, which may be none."""
    for part, rows in {"decode": _decode, "prefill": _prefill, "kl": _kl, "peak": _peak, "start": _start}.items():
        if part in parts:
            yield from rows(parts[part])


def _each(figures, figure_of):
    return {name: figure_of(figures[name]) for name in GGUF if name in figures}


def _decode(figures):
    rows = {name: own["positions"] for name, own in figures["contenders"].items()}
    ms = {name: {int(at): row["median ms"] for at, row in own.items()} for name, own in rows.items()}
    peer, last = ms.get(PEER, {}), max((at for own in ms.values() for at in own), default=0)
    if PIECE in peer:
        label = f"a token's time, at the worst position up to {last:,} / the peer's at {PIECE}"
        yield label, _each(ms, lambda own: max(own.values()) / peer[PIECE]), {"at_most": 1.25}
    for at in peer:
        target = {"at_least": OVER_PEER[at]} if at in OVER_PEER else {}
        yield f"decode speed at {at:,} / the peer's", _each(ms, lambda own, at=at: peer[at] / own[at]), target
    over = {name: row["median ms"] / row["floor ms"] for name in GGUF if (row := rows.get(name, {}).get(str(last)))}
    yield f"a token's time at {last:,} / one read of the weights and the state", over, {}


def _prefill(figures):
    speeds, length = figures["tokens/s"], figures["length"]
    for tokens in dict.fromkeys((PIECE, length)):
        yield f"prefill of {tokens:,}, tokens/s", {name: own[str(tokens)] for name, own in speeds.items()}, {}
    for tokens, least in {length: 4, PIECE: 0.8}.items() if PEER in speeds else ():
        ratios = _each(speeds, lambda own, tokens=tokens: own[str(length)] / speeds[PEER][str(tokens)])
        yield (
            f"prefill speed of {length:,} / the peer's of {tokens:,}",
            ratios,
            {"at_least": least} if length == READ else {},
        )


def _kl(figures):
    for text, kl in figures["short"].items():
        yield f"KL over {figures['fits']:,} tokens, which fit, {text}", kl, {"at_most": 0.005}
    for text, kl in figures["long"].items():
        target = {"at_most": 0.025} if figures["length"] == KL_LENGTH else {}
        yield f"KL at {figures['length']:,} tokens, {text}", kl, target


def _peak(peaks):
    positions = [int(at) for at in next(iter(peaks.values()), [])]
    if positions:
        yield f"peak MiB at {(last := positions[-1]):,}", _each(peaks, lambda own: own[str(last)]), {}
    if PEAK_FROM in positions[:-1]:
        ratios = _each(peaks, lambda own: own[str(last)] / own[str(PEAK_FROM)])
        yield f"peak memory at {last:,} / at {PEAK_FROM:,}", ratios, {"at_most": 1.05}


def _start(seconds):
    yield "seconds from the command to its first token", _each(seconds, lambda own: own["gguf"]), {}
    yield "those seconds with transformers", _each(seconds, lambda own: own["transformers"]), {}
    ratios = _each(seconds, lambda own: own["gguf"] / own["transformers"])
    yield "time to the first token / that with transformers", ratios, {"at_most": 0.5}
