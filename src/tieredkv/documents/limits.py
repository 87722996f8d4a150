"""What one file may cost. Sizes are in bytes."""

MIB = 2**20
LARGEST_COPY = 1024 * MIB  # of a document in a pipe or in gzip, which is held whole
BOMB = "looks like an archive bomb: it unpacks to more than 100 times its size"


def unpacking_limit(size: int) -> int:
    return max(16 * MIB, 100 * size)  # real documents unpack to 3 to 30 times their size


def memory_limit(size: int) -> int:
    return 512 * MIB + 64 * size


def time_limit(size: int) -> float:
    """Seconds of processor time."""
    return 10 + 10 * size / MIB


def over_limit(limit: int) -> str:
    return BOMB
