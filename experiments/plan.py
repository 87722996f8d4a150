"""The configurations that the findings need, and which measure each gets."""

STOCK = "stock"  # the model's ordinary cache
SINK = "sink:4,76"  # as many slots as the standing best

KMEANS_128, KMEANS_64, KMEANS_32 = "kmeans:m=128", "kmeans:m=64", "kmeans:m=32"
DPMEANS_128, DPMEANS_64 = "kmeans:m=128,birth=dpmeans", "kmeans:m=64,birth=dpmeans"
NO_ROPE, REINDEXED = "kmeans:m=128,rope=none", "kmeans:m=128,rope=reindex"
LEAKLESS_RAW, LEAKLESS_REINDEXED = "kmeans:m=64,leak=0", "kmeans:m=64,leak=0,rope=reindex"

BEST = "tiered"  # the standing best, and the 2x2's Nerode merging alone
NEITHER, GATE, BOTH = "tiered:nerode=0", "tiered:nerode=0,g=1", "tiered:g=1"
LONG_RING = "tiered:e=64"
GATED_32, UNGATED_32 = "tiered:m=32,nerode=0,g=1", "tiered:m=32,nerode=0"
PINNED = "tiered:m=60,pins=4"  # not the papers': it shows how much of a loss comes from merging the attention sinks

# (tau, tv): the paper's, then both 5 and 25 times as loose, then each of the two alone.
WORKING, LOOSE, LOOSEST = (0.2, 0.05), (1, 0.25), (5, 1.25)
THRESHOLDS = [WORKING, LOOSE, LOOSEST, (5, 0.05), (0.2, 1.25)]
MERGE_RULES = ["sum", "max"]


def swept(thresholds: tuple[float, float], merge: str) -> str:
    tau, tv = thresholds
    return BEST if (thresholds, merge) == (WORKING, "sum") else f"tiered:tau={tau},tv={tv},merge={merge}"


# A stream costs several times what the other measures do, so only those that a finding is about get one.
STREAMED = [
    *(STOCK, SINK, KMEANS_128, KMEANS_64, KMEANS_32, NO_ROPE, REINDEXED),
    *(BEST, NEITHER, GATE, BOTH, LONG_RING, GATED_32, UNGATED_32),
    *(swept(thresholds, merge) for thresholds in (LOOSE, LOOSEST) for merge in MERGE_RULES),
]
SWEEP = [swept(thresholds, merge) for thresholds in THRESHOLDS for merge in MERGE_RULES]
PLAN = {
    "exactness": [LEAKLESS_RAW, LEAKLESS_REINDEXED],
    "probe": [SINK, KMEANS_128, KMEANS_64, BEST, NEITHER, GATE, LONG_RING, PINNED],
    "validation": list(dict.fromkeys([*STREAMED, *SWEEP, DPMEANS_128, DPMEANS_64, PINNED])),
    "stream": STREAMED,
}
