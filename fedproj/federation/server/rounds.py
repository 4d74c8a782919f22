"""One round of training, configured and aggregated by any Flower strategy."""

import contextlib
import random
import time
from collections.abc import Iterator
from typing import Any, cast

from flwr.app import ConfigRecord, Message
from flwr.serverapp import Grid
from flwr.serverapp import strategy as flower

from fedproj.errors import FedprojError
from fedproj.events import logger
from fedproj.federation.message_types import TRAIN
from fedproj.federation.protocol.messages import decode_tensors, encode_reply, encode_tensors, get_metrics
from fedproj.federation.server.aggregation import compute_mean_loss
from fedproj.federation.server.federation import Federation
from fedproj.federation.server.flower_state import restore_state, store_state
from fedproj.federation.server.privacy import find_clear_update_reason
from fedproj.federation.server.secure_sum import average_updates
from fedproj.federation.strategy import Strategy
from fedproj.randomness import derive_seed
from fedproj.results.caveats import describe_clear_updates


def run_round(strategy: Strategy, round_strategy: flower.Strategy) -> float | None:
    """Advance `strategy.model` by one round. Return the mean loss, or None if there is none."""
    federation, state = strategy.federation, strategy.federation.state
    state.begin_round()
    number, model = state.current_round, strategy.model
    restore_state(round_strategy, number, model, strategy.memory)
    with _seed_random_module(derive_seed(strategy.settings.seed, "sample", state.current_task.index, number)):
        grid = cast(Grid, _SiteGrid(federation))
        outgoing = [*round_strategy.configure_train(number, encode_tensors(model), ConfigRecord(), grid)]
    trained, idle_sites = _collect_updates(strategy, round_strategy, outgoing)
    loss = compute_mean_loss(trained) if trained and not strategy.settings.epsilon else None
    if trained:
        if (arrays := round_strategy.aggregate_train(number, trained)[0]) is None:
            logger.warning(
                f"{type(round_strategy).__name__} returned no aggregate, so the model is unchanged"
            )
        else:  # NumPy's arithmetic may have widened the types
            aggregated = {
                name: value.to(model.get(name, value).dtype) for name, value in decode_tensors(arrays).items()
            }
            strategy.model = strategy.refine(aggregated)
        store_state(round_strategy, model, strategy.memory)
    state.end_round(loss, idle_sites)
    return loss


def _collect_updates(
    strategy: Strategy, round_strategy: flower.Strategy, outgoing: list[Message]
) -> tuple[list[Message], set[str]]:
    """Return the replies of the sites that trained, or one reply with their mean, and the idle sites."""
    federation, state = strategy.federation, strategy.federation.state
    active = [each for each in outgoing if federation.get_recipient(each) not in state.idle_sites]
    if not active:
        return [], set()
    if reason := find_clear_update_reason(strategy, round_strategy):
        if state.results.privacy.clear_update_reason != reason:
            logger.warning(describe_clear_updates(reason))
            state.record_clear_updates(reason)
        replies = federation.exchange_messages(TRAIN, active, parcel=strategy.parcel)
        trained = [each for each in replies if get_metrics(each)["num-examples"]]
        return trained, {*map(federation.get_sender, replies)} - {*map(federation.get_sender, trained)}
    # Idle sites still provide masks where the others are too few to spare one.
    cohort = active if len(active) > federation.sites.min_cohort_size else outgoing
    mean, counts = average_updates(
        federation, cohort, strategy.parcel, weights_by_images=strategy.weights_by_images
    )
    return [Message(encode_reply(mean), reply_to=active[0])] if mean.examples else [], {
        site for site, count in counts.items() if not count
    }


class _SiteGrid:
    """The grid as a strategy sees it: only accepted sites, in the order of their names."""

    def __init__(self, federation: Federation) -> None:
        self._federation, self._deadline = federation, 0.0

    def __getattr__(self, name: str) -> Any:
        return getattr(self._federation.grid, name)

    def get_node_ids(self) -> list[int]:
        sites, timeout = self._federation.sites, self._federation.settings.connect_timeout
        if (
            0 < self._deadline < time.monotonic()
        ):  # Flower's strategies wait for their minimum without a limit
            raise FedprojError(
                f"the Flower strategy still waits for more than {len(sites)} sites after "
                f"connect-timeout={timeout:g} seconds: lower its min_train_nodes and min_available_nodes"
            )
        node_ids = [*map(sites.get_node_id, sites.wait_for_present())]
        self._deadline = self._deadline or time.monotonic() + max(timeout, 1)
        return node_ids


@contextlib.contextmanager
def _seed_random_module(seed: int) -> Iterator[None]:
    """Flower's strategies sample nodes with the global `random`."""
    previous = random.getstate()
    random.seed(seed)
    try:
        yield
    finally:
        random.setstate(previous)
