"""How much more of the host's memory this process can take."""

from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path, PurePosixPath

import psutil

OWN_CGROUPS, CGROUPS = Path("/proc/self/cgroup"), Path("/sys/fs/cgroup")
# For each version of cgroups: the files of a group's limit and its use, and the counts of its page cache.
_VERSION_2 = "memory.max", "memory.current", ("active_file", "inactive_file")
_VERSION_1 = "memory.limit_in_bytes", "memory.usage_in_bytes", ("total_active_file", "total_inactive_file")


def free_bytes() -> int:
    return min([psutil.virtual_memory().available, *_free_in_cgroups()])


def _free_in_cgroups() -> Iterator[int]:
    """What each limit on this process leaves. A container's limit does not show in the host's own figures."""
    try:
        lines = OWN_CGROUPS.read_text().splitlines()
    except OSError:  # not Linux
        return
    for line in lines:
        _, controllers, path = line.split(":", 2)
        if not controllers:
            root, names = CGROUPS, _VERSION_2
        elif "memory" in controllers.split(","):
            root, names = CGROUPS / "memory", _VERSION_1
        else:
            continue
        own = PurePosixPath(path.lstrip("/"))
        for group in (own, *own.parents):
            with suppress(OSError, ValueError):  # the group is not mounted here, or its limit is "max"
                yield _free_in(root / group, *names)


def _free_in(group: Path, limit: str, used: str, page_cache: tuple[str, ...]) -> int:
    free = int((group / limit).read_text()) - int((group / used).read_text())
    counts = dict(line.split() for line in (group / "memory.stat").read_text().splitlines())
    return max(0, free + sum(int(counts.get(name, 0)) for name in page_cache))  # the kernel can drop the page cache
