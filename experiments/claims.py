"""Each finding of the papers as checks on one model's results.

Streams are judged by the papers' own measure, the floor. Gibberish has a high floor too, so cross-entropy is shown
beside such a finding, without deciding it.
"""

import json
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import plan
from noise import Check

# The least differences that count.
NATS = 0.01
RATIO = 0.02
POSITIONS = 1


class Results:
    """What findings.py saved for one model. Arrays have an entry for each passage or seed."""

    def __init__(self, path: Path) -> None:
        self.data = json.loads(path.read_text(encoding="utf-8"))
        if any(name not in self.data.get(kind, {}) for kind, names in plan.PLAN.items() for name in names):
            raise ValueError(f"{path} is not a finished run; findings.py takes it up where it stopped")
        self.setting = self.data["setting"]
        self.name = Path(self.setting["model"]).name

    def loss(self, name: str, part: str = "losses") -> np.ndarray:
        return np.array(self.data["validation"][name][part])

    def agreement(self, name: str, memory: str = "full") -> np.ndarray:
        return np.array(self.data["probe"][name][memory])

    def ratios(self, name: str) -> np.ndarray:
        return np.array(self.data["stream"][name]["ratios"])

    def floor(self, name: str) -> np.ndarray:
        return np.array(self.data["stream"][name]["floors"])

    def collapses(self, name: str) -> int:
        """Seeds whose floor is under half the distinct-token ratio of the real text."""
        return int((self.floor(name) < self.data["text_ratio"] / 2).sum())

    def count(self, kind: str, name: str, event: str) -> int:
        return self.data[kind][name]["counts"].get(event, 0)


@dataclass
class Finding:
    title: str
    claim: str
    paper: str
    ours: str  # the figures to set beside the paper's
    checks: list[Check]  # none: it cannot be tested
    beside: list[Check] = field(default_factory=list)  # shown, but no part of the verdict


def floors(r: Results, *names: str) -> str:
    return " against ".join(f"{r.floor(name).mean():.2f}" for name in names)


def losses(r: Results, *names: str) -> str:
    return " against ".join(f"{r.loss(name).mean():.3f}" for name in names)


def lower_loss(r: Results, better: str, worse: str, by: float = NATS) -> Check:
    return Check(f"cross-entropy of `{worse}` less `{better}`", r.loss(worse) - r.loss(better), low=by)


def higher_floor(r: Results, better: str, worse: str, by: float = RATIO) -> Check:
    return Check(f"floor of `{better}` less `{worse}`", r.floor(better) - r.floor(worse), low=by)


def agrees_more(r: Results, better: str, worse: str, by: float = POSITIONS) -> Check:
    return Check(f"probe once full, `{better}` less `{worse}`", r.agreement(better) - r.agreement(worse), low=by)


def never_collapses(r: Results, name: str) -> Check:
    return Check(f"seeds of `{name}` that collapse", r.collapses(name), high=0)


def collapses(r: Results, name: str) -> Check:
    return Check(f"seeds of `{name}` that collapse", r.collapses(name), low=1)


def sags(r: Results, name: str) -> Check:
    ratios = r.ratios(name)
    return Check(f"distinct ratio of `{name}`, first window less last", ratios[:, 0] - ratios[:, -1], low=RATIO)


def share_of(r: Results, kind: str, event: str, name: str, other: str, at_most: float) -> Check:
    ours, theirs = r.count(kind, name, event), r.count(kind, other, event)
    what = f"{event.replace('nerode_', 'Nerode ')} of `{name}` as a share of `{other}`"
    return Check(what, ours / theirs if theirs else np.nan, high=at_most)


def kmeans_findings(r: Results) -> list[Finding]:
    exactness = r.data["exactness"][plan.LEAKLESS_REINDEXED]
    first, *_, last = r.ratios(plan.KMEANS_128).mean(0)
    return [
        Finding(
            "K-Means 1",
            "Dropping the lattice loses nothing and doubles the speed",
            "2× the speed of Lattice Memory, which is not specified",
            "",
            [],
        ),
        Finding(
            "K-Means 2",
            "Birth policy matters more than capacity: DP-means throttles itself",
            "almost nothing births",
            f"{r.count('validation', plan.DPMEANS_128, 'births'):,} births "
            f"against {r.count('validation', plan.KMEANS_128, 'births'):,}",
            [
                share_of(r, "validation", "births", plan.DPMEANS_128, plan.KMEANS_128, at_most=0.25),
                Check(
                    f"cross-entropy of `{plan.DPMEANS_64}` less `{plan.DPMEANS_128}`",
                    r.loss(plan.DPMEANS_64) - r.loss(plan.DPMEANS_128),
                    low=-NATS,
                    high=NATS,
                ),
                lower_loss(r, plan.KMEANS_64, plan.DPMEANS_128),
            ],
        ),
        Finding(
            "K-Means 3",
            "Deep streams degrade, and more so without positions",
            "near position 1,900",
            f"distinct ratio from {first:.2f} to {last:.2f}; floor {floors(r, plan.NO_ROPE, plan.KMEANS_128)}",
            [sags(r, plan.KMEANS_128), higher_floor(r, plan.KMEANS_128, plan.NO_ROPE)],
            [sags(r, plan.KMEANS_64), lower_loss(r, plan.KMEANS_128, plan.NO_ROPE)],
        ),
        Finding(
            "K-Means 4",
            "Re-indexed RoPE reads exactly, but makes deep streams worse",
            "1.4e-5 in the logits",
            f"{exactness['difference']:.1e}; floor {floors(r, plan.REINDEXED, plan.KMEANS_128)}",
            [
                # Float noise grows with the logits, and some models' are in the thousands.
                Check(
                    f"largest logit error of `{plan.LEAKLESS_REINDEXED}`",
                    exactness["difference"],
                    high=1e-4 * exactness["largest_logit"],
                ),
                higher_floor(r, plan.KMEANS_128, plan.REINDEXED),
            ],
            [lower_loss(r, plan.KMEANS_128, plan.REINDEXED)],
        ),
    ]


def tiered_findings(r: Results) -> list[Finding]:
    loose_sum, loose_max = (plan.swept(plan.LOOSE, merge) for merge in plan.MERGE_RULES)
    loosest_sum, loosest_max = (plan.swept(plan.LOOSEST, merge) for merge in plan.MERGE_RULES)
    gate_behind_ring = r.loss(plan.GATE) - r.loss(plan.NEITHER)
    gate_without_ring = r.loss(plan.DPMEANS_64) - r.loss(plan.KMEANS_64)
    return [
        Finding(
            "Tiered 1",
            "The ring fixes short-range fidelity, and merging does it no harm",
            "68 of 70",
            f"{r.agreement(plan.BEST, 'empty').mean():.1f} from empty, {r.agreement(plan.BEST).mean():.1f} once full",
            [
                Check(f"probe from empty, `{plan.BEST}`", r.agreement(plan.BEST, "empty"), low=68),
                agrees_more(r, plan.BEST, plan.KMEANS_64),
                agrees_more(r, plan.BEST, plan.NEITHER, by=-POSITIONS),
            ],
            [
                Check(f"probe once full, `{plan.BEST}`", r.agreement(plan.BEST), low=68),
                agrees_more(r, plan.BEST, plan.KMEANS_128),
                agrees_more(r, plan.BEST, plan.SINK),
            ],
        ),
        Finding(
            "Tiered 2",
            "A long ring lets generation lock onto its own tail",
            "e=64 collapses on some seeds, e=16 never",
            f"e=64 on {r.collapses(plan.LONG_RING)} of {r.setting['seeds']}, e=16 on {r.collapses(plan.BEST)}",
            [higher_floor(r, plan.BEST, plan.LONG_RING), collapses(r, plan.LONG_RING), never_collapses(r, plan.BEST)],
            [lower_loss(r, plan.BEST, plan.LONG_RING)],
        ),
        Finding(
            "Tiered 3",
            "Aggressive merging harms streams; max for sum relieves that, but sets no new best",
            "tau=0.2, tv=0.05 works",
            f"floor {floors(r, loosest_sum, plan.BEST)}; {floors(r, loosest_max)} with max",
            [
                higher_floor(r, plan.BEST, loosest_sum),
                higher_floor(r, loosest_max, loosest_sum),
                lower_loss(r, plan.BEST, plan.swept(plan.WORKING, "max"), by=-NATS),
            ],
            [
                higher_floor(r, plan.BEST, loose_sum),
                higher_floor(r, loose_max, loose_sum),
                lower_loss(r, plan.BEST, loosest_sum),
                lower_loss(r, loosest_max, loosest_sum),
            ],
        ),
        Finding(
            "Tiered 4",
            "The surprise gate works, but only behind the ring",
            "no figure",
            f"floor {floors(r, plan.GATE, plan.NEITHER)}",
            [
                Check(f"refusals of `{plan.GATE}`", r.count("stream", plan.GATE, "refusals"), low=1),
                higher_floor(r, plan.GATE, plan.NEITHER),
                Check(
                    "cross-entropy that gating adds without the ring, less what it adds behind it",
                    gate_without_ring - gate_behind_ring,
                    low=NATS,
                ),
            ],
            [lower_loss(r, plan.GATE, plan.NEITHER)],
        ),
        Finding(
            "Tiered 5",
            "Gate and Nerode merging each rescue streams, and both are the gate alone",
            "merges drop to about 0",
            f"{r.count('stream', plan.BOTH, 'nerode_merges'):,} merges with the gate, "
            f"{r.count('stream', plan.BEST, 'nerode_merges'):,} without",
            [
                higher_floor(r, plan.BEST, plan.NEITHER),
                higher_floor(r, plan.GATE, plan.NEITHER),
                share_of(r, "stream", "nerode_merges", plan.BOTH, plan.BEST, at_most=0.1),
                Check(
                    f"cross-entropy of `{plan.BOTH}` less `{plan.GATE}`",
                    r.loss(plan.BOTH) - r.loss(plan.GATE),
                    low=-NATS,
                    high=NATS,
                ),
            ],
            [lower_loss(r, plan.BEST, plan.NEITHER), lower_loss(r, plan.GATE, plan.NEITHER)],
        ),
        Finding(
            "Tiered 6",
            "With the gate a bank of 32 holds up, where ungated k-means collapses",
            "floors of 0.40, 0.35 and 0.38",
            f"floor {floors(r, plan.GATED_32)}; {floors(r, plan.UNGATED_32)} with no gate; "
            f"{floors(r, plan.KMEANS_32)} for k-means",
            [
                never_collapses(r, plan.GATED_32),
                collapses(r, plan.KMEANS_32),
                higher_floor(r, plan.GATED_32, plan.KMEANS_32),
            ],
            [higher_floor(r, plan.GATED_32, plan.UNGATED_32), lower_loss(r, plan.GATED_32, plan.UNGATED_32)],
        ),
    ]


def baseline_findings(r: Results) -> list[Finding]:
    return [
        Finding(
            "Sink baseline",
            "Tiered Memory beats sinks and a window of as many slots",
            "implied; the section has no figures",
            losses(r, plan.BEST, plan.SINK),
            [lower_loss(r, plan.BEST, plan.SINK)],
            [higher_floor(r, plan.BEST, plan.SINK), lower_loss(r, plan.PINNED, plan.SINK)],
        ),
        Finding(
            "Standing best",
            "At twice the trained length it beats exact attention and k-means; 64 centroids act like 128",
            "2.0644 against 2.6080",
            losses(r, plan.BEST, plan.STOCK),
            [
                lower_loss(r, plan.BEST, plan.STOCK),
                lower_loss(r, plan.BEST, plan.KMEANS_128),
                higher_floor(r, plan.BEST, plan.KMEANS_128, by=-RATIO),
            ],
            [lower_loss(r, plan.BEST, plan.KMEANS_64), higher_floor(r, plan.BEST, plan.KMEANS_64)],
        ),
        Finding(
            "Frozen tax",
            "Untuned k-means loses to exact attention at twice the trained length",
            "4.2283 against 2.6080",
            losses(r, plan.KMEANS_128, plan.STOCK),
            [lower_loss(r, plan.STOCK, plan.KMEANS_128)],
            [lower_loss(r, plan.STOCK, plan.KMEANS_64)],
        ),
    ]


def findings(results: Results) -> list[Finding]:
    return kmeans_findings(results) + tiered_findings(results) + baseline_findings(results)
