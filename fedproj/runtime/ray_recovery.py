"""Replacement of Ray actors that die during a simulation, for example for lack of memory.

Flower's backend returns a dead actor to its pool, so every later message that reaches it fails.
"""

import functools
import sys
from typing import Any

from fedproj.events import logger

MAX_ATTEMPTS = 3


@functools.cache
def enable_actor_replacement() -> None:
    """Patch Flower's Ray backend, which runs in the ServerApp's process, to retry on a new actor.

    A retry is safe because a site discards the state that an unfinished exchange wrote.
    """
    if "flwr.simulation.app" not in sys.modules:  # a deployment, or a `LocalGrid`
        return
    from flwr.server.superlink.fleet.vce.backend.raybackend import RayBackend
    from flwr.simulation.ray_transport.ray_actor import BasicActorPool
    from ray.exceptions import OutOfMemoryError, RayActorError

    fetch_result, process_message = (
        BasicActorPool.fetch_result_and_return_actor_to_pool,
        RayBackend.process_message,
    )

    def fetch_result_or_replace_actor(pool: Any, future: Any) -> Any:
        try:
            return fetch_result(pool, future)
        except (RayActorError, OutOfMemoryError):
            pool._future_to_actor[future] = pool.create_actor_fn()  # the backend adds it to the pool
            raise

    def process_message_with_retries(backend: Any, message: Any, context: Any) -> Any:
        for _ in range(MAX_ATTEMPTS - 1):
            try:
                return process_message(backend, message, context)
            except (RayActorError, OutOfMemoryError):
                logger.info("A simulation worker was killed; a new worker repeats its message")
        return process_message(backend, message, context)

    BasicActorPool.fetch_result_and_return_actor_to_pool = fetch_result_or_replace_actor  # type: ignore[assignment]
    RayBackend.process_message = process_message_with_retries  # type: ignore[assignment]
