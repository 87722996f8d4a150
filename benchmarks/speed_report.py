"""From the times of a run of speed.py to its record. Ratios are taken here, so that none can span two runs."""

from itertools import product
from statistics import fmean, median

import numpy as np
import records
from speed_contender import ANCHORS, BATCH, LLAMA, ONE_CALL, OURS, PIECE, STOCK
from tables import setting

RIVALS = {name: [name] for name in ("ours", *STOCK)} | {"llama": LLAMA}
RATIOS = [*product(["ours"], ["dynamic", "static"]), *product(["ours-compiled"], ["ours", "static-compiled", "llama"])]


def rows_of(results, name):
    """A contender's figures, by position."""
    return {int(position): rows[name] for position, rows in results["positions"].items() if name in rows}


def slowest(times):
    """The 99th percentile."""
    return float(np.percentile(times, 99))


def batch_speeds(times):
    """Tokens a second with one row, and with a batch."""
    return [rows / fmean(times[str(rows)]) for rows in (1, BATCH)]


def speedups(results, name, rivals):
    """By position, the speed of `name` over that of the fastest of `rivals`."""
    return {
        int(position): min(times) / fmean(rows[name]["times"])
        for position, rows in results["positions"].items()
        if name in rows and (times := [fmean(rows[rival]["times"]) for rival in rivals if rival in rows])
    }


def summarise(results):
    read, long = results["task"]["read"], results["task"]["long"]
    contenders, overall = {}, {}
    for name in dict.fromkeys([*results["contenders"], *results["reading"]]):
        if ("dynamic" if name == ONE_CALL else name) in results["failures"]:
            continue
        positions = {str(at): _at_position(results, name, row) for at, row in rows_of(results, name).items()}
        own = contenders[name] = results["contenders"].get(name, {}) | {"positions": positions}
        if seconds := results["reading"].get(name):
            own |= {"prefill": read / seconds[str(read)], "prefill settings": results["reading_settings"].get(name)}
            if long > read and name in OURS:
                overall[f"our prefill time, {long:,} / {read:,} tokens"] = seconds[str(long)] / seconds[str(read)]
        if name in results["batches"]:
            own["batch"] = dict(zip(("1", str(BATCH)), batch_speeds(results["batches"][name]), strict=True))
    if leads := [lead for anchor in ANCHORS for lead in speedups(results, "ours", [anchor]).values()]:
        overall[f"decode speed, ours at any position / stock at {PIECE}"] = [min(leads), max(leads)]
    ratios = {f"{name} / {rival}": each for name, rival in RATIOS if (each := speedups(results, name, RIVALS[rival]))}
    return {"contenders": contenders, "ratios": ratios, "overall": overall, "GB/s": results["bandwidth"] / 1e9}


def _at_position(results, name, row):
    times = [1000 * each for each in row["times"]]
    floor = (results["contenders"][name]["weight_bytes"] + row["state_bytes"]) / results["bandwidth"]
    figures = {"median ms": median(times), "p99 ms": slowest(times), "mean ms": fmean(times), "floor ms": 1000 * floor}
    figures |= {"peak MiB": row["peak_bytes"] / records.MIB, "state MiB": row["state_bytes"] / records.MIB}
    if "read_seconds" in row:
        figures["prefill"] = PIECE / row["read_seconds"]
    figures |= {key: row[key] for key in ("settings", "read_settings") if row.get(key)}
    return figures | {"ms": [round(each, 1) for each in times]}


def keep(recorder, figures):
    """An older run loses the rivals that were run again at all its positions, and keeps ours beside the rest."""
    name, fresh = recorder.part("model", "dtype", "memory"), set(figures["contenders"])
    record = {f"{name} | {recorder.run['date']} {' '.join(sorted(fresh))}": {"run": recorder.run, "figures": figures}}
    kept = records.load(recorder.folder, "speed")
    for part, old in list(kept.items()):
        before, now = old["run"]["arguments"], recorder.run["arguments"]
        if setting(part) != name or before["device"] != now["device"] or {*before["positions"]} - {*now["positions"]}:
            continue
        contenders, ratios = old["figures"]["contenders"], old["figures"]["ratios"]
        if fresh >= set(contenders):
            del kept[part]
        replaced = fresh - set(OURS)
        for rival in replaced:
            contenders.pop(rival, None)
        for label in [label for label in ratios if replaced & set(RIVALS[label.partition(" / ")[2]])]:
            del ratios[label]
        old["figures"]["overall"] = {k: v for k, v in old["figures"]["overall"].items() if k not in figures["overall"]}
    records.write(recorder.folder, "speed", record | kept)
    return record
