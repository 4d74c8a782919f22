"""The number of CPU cores that this process may use."""

import functools


@functools.cache
def count_usable_cores() -> int:
    """Count the cores that the affinity mask and a container's cgroup CPU quota allow."""
    import loky  # imported here to keep `fedproj --help` fast

    return int(loky.cpu_count())


def count_cores_per_site(concurrent_sites: int) -> int:
    """Count the cores of each simulated site if up to `concurrent_sites` run at once."""
    return max(1, count_usable_cores() // concurrent_sites)
