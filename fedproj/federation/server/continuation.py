"""`continue-from`: a new run that starts where a finished one ended, which stays as it is."""

from collections.abc import Collection
from pathlib import Path

from fedproj.errors import FedprojError, format_names
from fedproj.events import logger
from fedproj.federation.protocol import ClientInfo, RunIdentity
from fedproj.federation.server.output_directory import OutputDirectory
from fedproj.federation.server.run_state import RunState
from fedproj.federation.server.withdrawal import list_new_withdrawals
from fedproj.results.run_results import RunResults
from fedproj.settings import Settings, Trait
from fedproj.tensors import StateDict


def load_parent_run(settings: Settings, identity: RunIdentity) -> tuple[RunState, StateDict]:
    """Return the parent's last checkpoint as the first state of `identity`. A withdrawal starts empty."""
    state, tensors = OutputDirectory(Path(settings.continue_from)).load_checkpoint()
    parent_table, table = state.requested_settings, settings.to_table()
    for key in Settings.list_keys(Trait.FIXED):
        if parent_table.get(key, table[key]) != table[key]:
            raise FedprojError(f"{key}={table[key]!r}, but the run to continue has {parent_table[key]!r}")
    if settings.epsilon and not state.results.privacy.epsilon:
        raise FedprojError("epsilon cannot cover the run to continue, which has none: start a new run")
    if list_new_withdrawals(settings, state.results):
        source = state.run.model_copy(update={"out": settings.continue_from, "rebuilds": None})
        return RunState.create_new(
            identity.model_copy(update={"rebuilds": source}),
            table,
            state.backbone_fingerprint,
            state.preprocessing,
        ), {}
    if "memory.moments.counts" in tensors:  # format 2 and earlier record no deferred classes
        counts = zip(state.classes, tensors["memory.moments.counts"].tolist(), strict=False)
        state.defer_classes([name for name, count in counts if not count])
    state.begin_continuation(identity, table)
    return state, tensors


def check_site_histories(
    sites: Collection[ClientInfo], settings: Settings, parent_images: int, *, has_personal_state: bool
) -> None:
    """Refuse to continue where lost state matters. `parent_images` counts the parent's training set."""
    if not (lost := sorted(site.name for site in sites if not site.has_history)):
        return
    where = (
        f"{settings.continue_from}/sites"
        if any(site.simulated_site_count for site in sites)
        else "their state-dir"
    )
    problem = f"the state of {format_names(lost)} from the run to continue is missing in {where}"
    if has_personal_state:
        raise FedprojError(
            f"{problem}, and {settings.strategy} keeps the personal models there: restore it, or start a "
            "new run"
        )
    uncertain_count = sum(site.old_train_images for site in sites if not site.has_history)
    is_unchanged = not uncertain_count or sum(site.old_train_images for site in sites) == parent_images
    if not (is_unchanged or settings.accept_changes):
        raise FedprojError(
            f"{problem}. The old classes' images have changed, and only that state says which of them the "
            "model has learnt. Restore it, or add accept-changes=true to learn the new classes alone"
        )
    if uncertain_count:
        logger.info(
            f"Note: {problem}, so {uncertain_count:,} training images of old classes count as already learnt"
        )


def compare_test_sets(results: RunResults, sites: Collection[ClientInfo]) -> None:
    """Record how the old classes' test images differ from those that the parent run was scored on."""
    before, now = sum(count for *_, count in results.confusion), sum(site.old_test_images for site in sites)
    kept = min(before, now - sum(site.added_test_images for site in sites))
    results.record_test_set_change(added_count=now - kept, removed_count=before - kept)
