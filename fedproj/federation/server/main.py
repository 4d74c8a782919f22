"""From a run config to results: everything that the ServerApp does."""

import contextlib
import logging
import time
import uuid
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from flwr.serverapp import Grid

from fedproj.errors import FedprojError
from fedproj.events import RunEnded, emit_event, logger
from fedproj.federation.protocol import RunIdentity
from fedproj.federation.server import notices
from fedproj.federation.server.aggregation import check_site_count
from fedproj.federation.server.channel import Channel
from fedproj.federation.server.configuration import check_unused_settings, configure_strategy, list_used_keys
from fedproj.federation.server.continuation import check_site_histories, compare_test_sets, load_parent_run
from fedproj.federation.server.federation import Federation
from fedproj.federation.server.output_directory import (
    OutputDirectory,
    claim_directory,
    record_invalid_settings,
)
from fedproj.federation.server.planning import exclude_small_classes, plan_tasks
from fedproj.federation.server.preprocessing import negotiate_preprocessing
from fedproj.federation.server.privacy import check_epsilon, describe_privacy
from fedproj.federation.server.run_state import RunState
from fedproj.federation.server.task_loop import restore_strategy, run_tasks
from fedproj.federation.server.withdrawal import check_remaining_sites
from fedproj.federation.strategy import Strategy
from fedproj.model.adapters import check_adapter_support, get_adapter_of_part
from fedproj.model.backbone import Backbone, load_backbone
from fedproj.model.hardware import choose_hardware
from fedproj.results.cross_validation import merge_folds
from fedproj.results.files import REPORT_FILE, get_fold_directory
from fedproj.results.parent_run import inherit_settings, read_stored_settings
from fedproj.results.run_results import Privacy, RunResults
from fedproj.settings import Settings
from fedproj.settings.resolution import drop_auto_values
from fedproj.tensors import StateDict


def serve_run(grid: Grid, run_config: Mapping[str, Any]) -> Path:
    """Run, resume or continue what `run_config` describes, and return the output directory."""
    start_time = time.monotonic()
    with _report_user_errors():
        with record_invalid_settings(run_config):
            given = inherit_settings(drop_auto_values(run_config))
            strategy_type, settings = configure_strategy(given)
        used_keys = list_used_keys(strategy_type, settings)
        with claim_directory(settings, used_keys) as directory:
            stored = (
                directory.load_checkpoint()[0].requested_settings
                if directory.has_checkpoint
                else read_stored_settings(settings.continue_from)
            )
            check_unused_settings(given, strategy_type, settings, stored)
            hardware = choose_hardware(settings.device, settings.precision)
            backbone = load_backbone(settings.backbone, settings.image_size or None, hardware)
            for part in strategy_type.layout(settings).adapter_parts:
                check_adapter_support(get_adapter_of_part(part), backbone)
            if settings.epsilon:
                check_epsilon(strategy_type, settings, backbone)
            session = _Session(grid, strategy_type, backbone, used_keys, has_exact_tasks="tasks" in given)
            if settings.folds:
                results = session.run_folds(settings, directory)
            else:
                results = session.run_once(settings, directory, start_time)
            _write_report(directory)
    notices.report_outcome(results)
    sent_results = results.model_dump(mode="json") if session.has_real_sites else None
    emit_event(RunEnded(output_directory=str(directory.path), results=sent_results))
    logger.info(f"Completed. Results: {directory.path}")
    return directory.path


@dataclass
class _Session:
    """One start of the server, which the folds of a cross-validation share."""

    grid: Grid
    strategy_type: type[Strategy]
    backbone: Backbone
    used_keys: set[str]
    has_exact_tasks: bool
    has_real_sites: bool = False
    id: str = field(default_factory=lambda: uuid.uuid4().hex)

    def run_folds(self, settings: Settings, directory: OutputDirectory) -> RunResults:
        """Complete each fold as a run of its own in a subdirectory, and merge their results."""
        directory.write_results(RunResults(settings=settings.to_table()))
        folds = []
        for index in range(settings.folds):
            fold = OutputDirectory(get_fold_directory(directory.path, index))
            if not fold.is_finished:
                logger.info(f"Fold {index + 1}/{settings.folds}")
                fold_settings = settings.model_copy(update={"out": str(fold.path)})
                with claim_directory(fold_settings, self.used_keys):
                    self.run_once(fold_settings, fold, time.monotonic(), index)
            folds.append(fold.read_results())
        directory.write_results(
            results := merge_folds(folds, folds[0].settings | {"out": str(directory.path)})
        )
        return results

    def run_once(
        self, requested: Settings, directory: OutputDirectory, start_time: float, fold_index: int = 0
    ) -> RunResults:
        """Take one run from its checkpoint, or from the start, to its end."""
        is_resumed, out = directory.has_checkpoint, str(directory.path)
        state, tensors = (
            directory.load_checkpoint() if is_resumed else self._create_state(requested, out, fold_index)
        )
        if state.backbone_fingerprint != self.backbone.fingerprint:
            raise FedprojError(
                f"the weights of backbone {self.backbone.name!r} differ from those the run began with"
            )
        state.begin_session(out)
        settings = requested.model_copy(update={"out": out, "image_size": self.backbone.image_size})
        logger.info(f"{'Resuming' if is_resumed else 'Writing to'} {out}")

        strategy = self.strategy_type(
            settings, self.backbone, self._connect_sites(settings, state, is_resumed)
        )
        strategy.summary()
        if is_resumed or state.parent:
            restore_strategy(strategy, tensors)
        else:
            strategy.begin_run()
        run_tasks(strategy, directory, start_time)
        return state.results

    def _create_state(self, settings: Settings, out: str, fold_index: int) -> tuple[RunState, StateDict]:
        identity = RunIdentity(id=uuid.uuid4().hex, out=out, fold_index=fold_index)
        if settings.continue_from:
            return load_parent_run(settings, identity)
        return RunState.create_new(identity, settings.to_table(), self.backbone.fingerprint), {}

    def _connect_sites(self, settings: Settings, state: RunState, is_resumed: bool) -> Federation:
        """Complete the handshakes, and plan the tasks unless the run has them already."""
        strategy_type = self.strategy_type
        layout = strategy_type.layout(settings)
        federation = Federation(Channel(self.grid, state, settings, strategy_type.client, layout, self.id))
        parent = (
            OutputDirectory(Path(settings.continue_from)).read_results()
            if settings.continue_from and not is_resumed
            else None
        )
        rebuilt = parent if state.run.rebuilds else None
        federation.sites.connect_sites(
            len(rebuilt.sites.keys() - settings.list_withdrawn_sites()) if rebuilt else 1
        )
        sites, self.has_real_sites = federation.sites.values(), not federation.sites.simulated_site_count
        stored = state.preprocessing if is_resumed or parent else None
        state.set_preprocessing(negotiate_preprocessing(settings, sites, stored))
        notices.report_sites(federation, self.backbone)
        if is_resumed:
            notices.report_additions(federation)
            if state.excluded_classes is None:  # format 3 and earlier
                exclude_small_classes(federation, state.classes)
                state.set_privacy(
                    describe_privacy(settings, self.used_keys, Privacy(), not self.has_real_sites)
                )
                state.record_clear_updates("a release without secure aggregation began this run")
        else:
            check_site_count(settings, settings.count_sampled_sites(len(sites)))
            if state.parent:
                parent_images = state.results.lineage[-2].train_images
                check_site_histories(
                    sites,
                    settings,
                    parent_images,
                    has_personal_state=strategy_type.has_personal_state(settings),
                )
                if not settings.epsilon:
                    compare_test_sets(state.results, sites)
            if rebuilt:
                check_remaining_sites(settings, rebuilt, federation.sites)
            state.set_privacy(
                describe_privacy(
                    settings, self.used_keys, parent.privacy if parent else Privacy(), not self.has_real_sites
                )
            )
            plan_tasks(
                federation,
                strategy_type.uses_backlog(settings),
                self.has_exact_tasks,
                rebuilt.tasks if rebuilt else None,
            )
        state.record_settings(settings.to_table())
        return federation


def _write_report(directory: OutputDirectory) -> None:
    from fedproj.results.report.page import write_report  # matplotlib is slow to import

    try:
        write_report([directory.path], directory.path / REPORT_FILE)
        logger.info(f"Report: {directory.path / REPORT_FILE}")
    except FedprojError as error:
        logger.warning(f"The run is complete, but has no report: {error}")


@contextlib.contextmanager
def _report_user_errors() -> Iterator[None]:
    """Show invalid input as one line. It must still be raised, for Flower to fail the run."""
    try:
        yield
    except FedprojError as error:
        emit_event(RunEnded(error=str(error)))
        logger.error(f"Error: {error}")
        logging.getLogger("flwr").addFilter(_is_not_user_error)
        raise


def _is_not_user_error(record: logging.LogRecord) -> bool:
    return not (record.exc_info and isinstance(record.exc_info[1], FedprojError))
