"""How much a compressed file may unpack to."""

MIB = 2**20
ALWAYS_ALLOWED = 16 * MIB
LARGEST_RATIO = 100  # real documents unpack to 3 to 30 times their size
NEVER_ALLOWED = 1024 * MIB


def unpacking_limit(file_size: int) -> int:
    return min(NEVER_ALLOWED, max(ALWAYS_ALLOWED, LARGEST_RATIO * file_size))


def over_limit(limit: int) -> str:
    return f"looks like an archive bomb: it unpacks to more than the limit of {limit // MIB:,} MiB for its size"
