"""Decoding on several cores."""

import collections
import functools
import itertools
import math
import sys
import time
from collections.abc import Callable, Generator, Iterable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor

from fedproj.cores import count_usable_cores

_MAX_CHUNK_SIZE = 64
_MIN_THREADED_SECONDS = 0.0004
"""Pillow releases the GIL while it decodes. Faster items are mostly Python, and threads slow them down."""
_PROBE_COUNT, _PROBE_SECONDS, _CHUNK_SECONDS = 16, 0.05, 0.05
_MIN_MULTIPROCESS_SECONDS = 1.0
"""Starting the worker processes takes about a third of this."""


def count_worker_threads() -> int:
    """Return torch's thread count, which is a simulated site's share of the cores, or else all cores."""
    return int(sys.modules["torch"].get_num_threads()) if "torch" in sys.modules else count_usable_cores()


def map_in_threads[Item, Result](function: Callable[[Item], Result], items: Sequence[Item]) -> list[Result]:
    """Map on `count_worker_threads` threads."""
    thread_count = count_worker_threads()
    results, min_seconds = [], math.inf
    for item in items[: 1 + min(len(items) // _MAX_CHUNK_SIZE, 7)]:
        start_time = time.perf_counter()
        results.append(function(item))
        min_seconds = min(min_seconds, time.perf_counter() - start_time)
    rest = items[len(results) :]
    if thread_count == 1 or min_seconds < _MIN_THREADED_SECONDS:
        return [*results, *map(function, rest)]
    chunks = itertools.batched(rest, min(_MAX_CHUNK_SIZE, 1 + len(rest) // (4 * thread_count)))
    mapped = _create_thread_pool(thread_count).map(functools.partial(_map_chunk, function), chunks)
    return [*itertools.chain(results, *mapped)]


def map_in_processes[Item, Result](
    function: Callable[[Item], Result], items: Iterable[Item], item_count: int, worker_count: int
) -> Generator[Result, None, None]:
    """Yield results in order, from `worker_count` processes if the first items show that this is faster."""
    items, durations = iter(items), list[float]()
    for item in itertools.islice(items, _PROBE_COUNT):
        start_time = time.perf_counter()
        result = function(item)
        durations.append(time.perf_counter() - start_time)
        yield result
        if sum(durations[1:]) > _PROBE_SECONDS:  # the first call also imports its decoder
            break
    item_seconds = sum(durations[1:]) / max(1, len(durations) - 1)
    if (item_count - len(durations)) * item_seconds < _MIN_MULTIPROCESS_SECONDS or worker_count == 1:
        yield from map(function, items)
        return
    import loky  # unlike multiprocessing, it does not run the user's script again in each worker

    pending: collections.deque[Future[list[Result]]] = collections.deque()
    with loky.ProcessPoolExecutor(worker_count, env={"OPENBLAS_NUM_THREADS": "1"}) as pool:
        try:
            for chunk in itertools.batched(items, math.ceil(_CHUNK_SECONDS / item_seconds)):
                pending.append(pool.submit(_map_chunk, function, chunk))
                if len(pending) > 3 * worker_count:
                    yield from pending.popleft().result()
            while pending:
                yield from pending.popleft().result()
        finally:
            for future in pending:
                future.cancel()


def _map_chunk[Item, Result](function: Callable[[Item], Result], chunk: Iterable[Item]) -> list[Result]:
    return [*map(function, chunk)]


@functools.cache
def _create_thread_pool(thread_count: int) -> ThreadPoolExecutor:
    return ThreadPoolExecutor(thread_count)
