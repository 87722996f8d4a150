"""What one file may cost. Sizes are in bytes."""

MIB = 2**20
LARGEST_COPY = 1024 * MIB  # of a document in a pipe or in gzip, which is held whole
BOMB = "looks like an archive bomb: it unpacks to more than 100 times its size"


def unpacking_limit(size: int) -> int:
    return max(16 * MIB, 100 * size)  # real documents unpack to 3 to 30 times their size


def memory_limit(size: int) -> int:
    import psutil

    return min(512 * MIB + 200 * size, psutil.virtual_memory().total // 2)  # a cell of 30 bytes can take 3,000


def time_limit(size: int) -> float:
    return 10 + 10 * size / MIB


def excess(size: int, text_size: int, memory: int, seconds: float) -> str:
    """Why a file that has cost so much memory and processor time is refused, or "" if it is not."""
    if memory > (most := memory_limit(size)):
        return f"is too large, or a bomb: it needs more than the limit of {most // MIB:,} MiB of memory"
    if seconds > (longest := time_limit(size + text_size)):  # a small PDF can hold many pages
        return f"is too complex, or a bomb: it takes more than the limit of {longest:,.0f} seconds for its size"
    return ""
