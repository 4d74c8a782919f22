"""The task-and-round loop that every strategy shares."""

import time

from fedproj.errors import FedprojError
from fedproj.events import format_duration, logger
from fedproj.federation.server.evaluation import evaluate_task
from fedproj.federation.server.output_directory import OutputDirectory
from fedproj.federation.server.rounds import run_round
from fedproj.federation.strategy import Strategy
from fedproj.model.spec import save_model
from fedproj.results.curves import open_curve_writer
from fedproj.results.files import MODEL_FILE
from fedproj.tensors import StateDict, add_prefix, strip_prefix

_CHECKPOINTED_ATTRIBUTES = ("model", "parcel", "memory")


def restore_strategy(strategy: Strategy, tensors: StateDict) -> None:
    """Give `strategy` the `tensors` of a checkpoint."""
    for name in _CHECKPOINTED_ATTRIBUTES:
        setattr(strategy, name, strip_prefix(name, tensors))
    strategy.migrate_memory()


def run_tasks(strategy: Strategy, directory: OutputDirectory, start_time: float) -> None:
    """Take a run from its current state to its end, with a checkpoint after each step."""
    state = strategy.federation.state
    time_origin, estimator = start_time - state.results.seconds, _TimeEstimator(strategy)

    def save_checkpoint() -> None:
        tensors = _collect_tensors(strategy)
        state.prepare_checkpoint(time.monotonic() - time_origin)
        directory.save_checkpoint(state, tensors)

    with open_curve_writer(directory.path) as write_curves:
        while state.task < len(state.results.tasks):
            state.enter_task()
            label, task_start_time = f"Task {state.task + 1}/{len(state.results.tasks)}", time.monotonic()
            if state.round is None:
                strategy.parcel = {}
                strategy.begin_task()
                state.begin_rounds()
                save_checkpoint()
                directory.write_results(state.results)

            round_strategy = strategy.create_round_strategy()
            while state.current_round < strategy.rounds():
                loss = run_round(strategy, round_strategy)
                save_checkpoint()
                write_curves(state.results)
                outcome = (
                    "done"
                    if strategy.settings.epsilon
                    else "no site had images"
                    if loss is None
                    else f"loss {loss:.3f}"
                )
                logger.info(
                    f"{label}, round {state.round}/{strategy.rounds()}: "
                    f"{outcome}{estimator.format_after_round()}"
                )

            strategy.end_task()
            evaluate_task(strategy)
            _save_shared_model(strategy, directory)
            remaining = estimator.format_after_task(time.monotonic() - task_start_time)
            strategy.parcel = {}
            state.end_task()
            save_checkpoint()
            directory.write_results(state.results)
            write_curves(state.results)
            accuracy = state.results.final_accuracy
            score = "no test images" if accuracy is None else f"accuracy {accuracy:.2f}%"
            logger.info(f"{label} done: {score} on {state.current_task.class_count} classes{remaining}")
    state.end_run()
    directory.write_results(state.results)


def _save_shared_model(strategy: Strategy, directory: OutputDirectory) -> None:
    state = strategy.federation.state
    if "head.weight" in (weights := strategy.final_weights(None)):
        save_model(
            directory.path / MODEL_FILE,
            weights,
            strategy.backbone,
            classes=state.current_task.classes,
            preprocessing=state.preprocessing,
            strategy=strategy.settings.strategy,
            precision=strategy.settings.precision,
        )


def _collect_tensors(strategy: Strategy) -> StateDict:
    tensors: StateDict = {}
    for attribute in _CHECKPOINTED_ATTRIBUTES:
        tensors |= add_prefix(attribute, getattr(strategy, attribute))
    for name, value in tensors.items():
        if not value.isfinite().all():
            position = f"task {strategy.task.index + 1}, round {strategy.federation.state.current_round}"
            raise FedprojError(f"{position}: the server's {name!r} holds NaN or infinity")
    return tensors


class _TimeEstimator:
    """Extrapolates from the rounds since this start, with the work between tasks spread over them."""

    def __init__(self, strategy: Strategy) -> None:
        self._strategy, self._state = strategy, strategy.federation.state
        self._start_time, self._round_count = time.monotonic(), 0

    def format_after_round(self) -> str:
        self._round_count += 1
        strategy, round_seconds = self._strategy, (time.monotonic() - self._start_time) / self._round_count
        remaining_rounds = strategy.rounds() - self._state.current_round
        if strategy.layout(strategy.settings).tuned_once:  # later tasks have no rounds to extrapolate to
            return _format_estimate(remaining_rounds * round_seconds, " of tuning")
        return _format_estimate(
            (remaining_rounds + self._state.later_task_count * strategy.rounds()) * round_seconds
        )

    def format_after_task(self, task_seconds: float) -> str:
        return (
            "" if self._strategy.rounds() else _format_estimate(self._state.later_task_count * task_seconds)
        )


def _format_estimate(seconds: float, qualifier: str = "") -> str:
    return f", about {format_duration(seconds)}{qualifier} left" if seconds else ""
