"""The server half of a method: a Flower strategy that also has hooks for tasks."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any, ClassVar

import torch
from flwr.app import ArrayRecord, ConfigRecord, Message, MetricRecord, RecordDict
from flwr.serverapp import Grid
from flwr.serverapp import strategy as flower

from fedproj.data.schedule import Task
from fedproj.events import logger
from fedproj.federation import message_types
from fedproj.federation.protocol import Reply
from fedproj.federation.protocol.messages import encode_tensors, get_metrics
from fedproj.federation.server.aggregation import apply_flower_rule, compute_mean_loss
from fedproj.federation.server.federation import Federation
from fedproj.federation.server.secure_sum import Cohort
from fedproj.model.backbone import Backbone
from fedproj.model.heads import expand_heads
from fedproj.model.layout import Layout, create_initial_weights, list_adapter_parts
from fedproj.randomness import create_numpy_generator
from fedproj.settings import Settings
from fedproj.settings.fields import MethodSettings
from fedproj.tensors import StateDict, compute_weighted_mean, create_generator

__all__ = ["Cohort", "Layout", "Reply", "Strategy", "list_adapter_parts"]


class Strategy(flower.Strategy):
    """Federated averaging of the layout's shared parts, task after task. Override any step.

    Whatever must outlive a round goes into `model`, `parcel`, `memory` or `details`. These are
    checkpointed, and other attributes are not.
    """

    client: ClassVar[str] = "plain"
    """The plug-in under `clients/` that holds the other half."""
    settings_type: ClassVar[type[Settings]] = Settings
    setting_groups: ClassVar[tuple[type[MethodSettings], ...]] = ()
    """The groups of `fedproj.settings.methods` that it or its client uses."""
    defaults: ClassVar[dict[str, Any]] = {}
    """Its values for the settings that are "auto"."""
    weights_by_images: ClassVar[bool] = True
    """Whether the mean weights each site by its images, or all sites equally."""
    supports_epsilon: ClassVar[bool] = False
    """Whether it runs under `epsilon`. A subclass does not inherit this."""

    def __init__(self, settings: Settings, backbone: Backbone, federation: Federation) -> None:
        self.settings, self.backbone, self.federation = settings, backbone, federation
        self.model: StateDict = {}
        """The shared weights."""
        self.parcel: StateDict = {}
        """The tensors that each site is sent once, and keeps, during a task."""
        self.memory: StateDict = {}
        """The tensors that stay on the server."""

    @classmethod
    def get_defaults(cls, given: Mapping[str, Any]) -> dict[str, Any]:
        """Return `defaults`, which an override can make depend on the values that the user has `given`."""
        return cls.defaults

    @classmethod
    def get_setting_groups(cls, settings: Settings) -> tuple[type[MethodSettings], ...]:
        """Return `setting_groups`, which an override can make depend on `settings`."""
        return cls.setting_groups

    @classmethod
    def layout(cls, settings: Settings) -> Layout:
        """Name the model's shared and personal parts."""
        return Layout.with_head(settings, *list_adapter_parts(settings))

    @classmethod
    def uses_backlog(cls, settings: Settings) -> bool:
        """Say whether a continued run learns from new images of its old classes."""
        return bool(cls.layout(settings).personal)

    @classmethod
    def has_personal_state(cls, settings: Settings) -> bool:
        """Say whether sites keep state without which a run cannot be continued."""
        return bool(cls.layout(settings).personal)

    @property
    def task(self) -> Task:
        """The current task."""
        return self.federation.state.current_task

    @property
    def details(self) -> dict[str, Any]:
        """JSON values that end up in `results.json`."""
        return self.federation.state.results.details

    def stream(self, *purpose: str | int) -> torch.Generator:
        """Return a generator that depends only on the seed, the task and `purpose`."""
        return create_generator(self.settings.seed, "server", self.task.index, *purpose)

    def sum_over_sites(self, action: str, tensors: StateDict, **arguments: Any) -> StateDict:
        """Call the client's `@summed` method `action` at each site, and return the secure total."""
        return Cohort.run_with_retries(
            self.federation, lambda cohort: cohort.compute_sum(action, tensors, **arguments)
        )

    # The steps of a method, in the order in which they are called.

    def begin_run(self) -> None:
        """Create the first model. A resumed or continued run has one already."""
        self.model = create_initial_weights(
            self.layout(self.settings).shared, self.backbone, self.settings.to_table()
        )

    def migrate_memory(self) -> None:
        """Update the `memory` of a resumed or continued run, which an earlier release may have written."""

    def begin_task(self) -> None:
        """Prepare for the task's rounds. `model` is still the previous task's."""
        self.model = expand_heads(self.model, self.task.class_count)

    def create_round_strategy(self) -> flower.Strategy:
        """Return the Flower strategy that configures and aggregates this task's rounds."""
        return self

    def rounds(self) -> int:
        """Count the task's rounds."""
        return self.settings.rounds

    def weights_for(self, site: str) -> StateDict:
        """Return the weights that `site` starts a round from."""
        return self.model

    def aggregate(self, updates: dict[str, Reply]) -> StateDict:
        """Return the next model. An override gets each site's update, so it turns secure aggregation off."""
        replies = updates.values()
        return compute_weighted_mean(
            [each.tensors for each in replies],
            [each.examples if self.weights_by_images else 1 for each in replies],
        )

    def refine(self, aggregated: StateDict) -> StateDict:
        """Adjust a round's aggregate, whichever rule made it. `model` is still the last round's."""
        return aggregated

    def end_task(self) -> None:
        """Finish the task's model before it is evaluated."""

    def final_weights(self, site: str | None) -> StateDict:
        """Return the weights that `site` evaluates, or for None the federation's own model."""
        return self.model if site is None else self.weights_for(site)

    # Flower's interface, which the task loop calls.

    def configure_train(
        self, server_round: int, arrays: ArrayRecord, config: ConfigRecord, grid: Grid
    ) -> list[Message]:
        """Address the model to a seeded sample of the sites."""
        sites = self.federation.sites.wait_for_present()
        generator = create_numpy_generator(self.settings.seed, "sample", self.task.index, server_round)
        count = self.settings.count_sampled_sites(len(sites))
        if self.settings.secure_aggregation:
            count = max(count, self.federation.sites.min_cohort_size)
        sample = [sites[i] for i in generator.permutation(len(sites))[:count]]
        config["server-round"] = server_round
        return self._create_messages(message_types.TRAIN, sample, self.weights_for, arrays, config)

    def aggregate_train(
        self, server_round: int, replies: Iterable[Message]
    ) -> tuple[ArrayRecord | None, MetricRecord | None]:
        """Aggregate the replies of the sites that had images to train on."""
        if not (trained := [each for each in replies if get_metrics(each)["num-examples"]]):
            return None, None
        if self.settings.aggregation == "mean":
            aggregated = self.aggregate(self.federation.read_replies(trained))
        else:
            aggregated = apply_flower_rule(self.settings, server_round, self.model, trained, self.memory)
        return encode_tensors(aggregated), MetricRecord({"loss": compute_mean_loss(trained)})

    def configure_evaluate(
        self, server_round: int, arrays: ArrayRecord, config: ConfigRecord, grid: Grid
    ) -> list[Message]:
        """Ask every site to score its test images of all classes so far."""
        sites = self.federation.sites.wait_for_present()
        return self._create_messages(message_types.EVALUATE, sites, self.final_weights, arrays, config)

    def aggregate_evaluate(self, server_round: int, replies: Iterable[Message]) -> MetricRecord | None:
        """Enter the sites' counts in the results."""
        results, by_site = self.federation.state.results, self.federation.read_replies(replies)
        tensors = [reply.tensors for reply in by_site.values() if reply.tensors]
        correct = {site: reply.metadata["correct"] for site, reply in by_site.items()}
        results.add_evaluation(
            self.task.index,
            [tuple(row) for each in tensors for row in each["confusion"].tolist()],
            {site: (count, by_site[site].examples - count) for site, count in correct.items()},
            tuple(torch.stack([each["shared_counts"] for each in tensors]).sum(dim=0).tolist()),
        )
        return None if results.final_accuracy is None else MetricRecord({"accuracy": results.final_accuracy})

    def summary(self) -> None:
        """Log what is about to run."""
        sites = self.federation.sites.values()
        train_count, test_count = (
            sum(site.train_images for site in sites),
            sum(site.test_images for site in sites),
        )
        images = (
            f"about {train_count:,} training"
            if self.settings.epsilon
            else f"{train_count:,} training and {test_count:,} test"
        )
        logger.info(
            f"{self.settings.strategy} on {self.backbone.name} at {self.backbone.image_size} px; "
            f"{len(sites)} sites ({'; '.join(sorted({site.hardware for site in sites}))}) with {images} "
            "images"
        )

    def _create_messages(
        self,
        message_type: str,
        sites: list[str],
        get_weights: Callable[[str], StateDict],
        arrays: ArrayRecord,
        config: ConfigRecord,
    ) -> list[Message]:
        """Sites that get the same tensors share one serialised copy. `arrays` is that of `model`."""
        messages, encoded = [], self.model
        for site in sites:
            weights = get_weights(site)
            if weights.keys() != encoded.keys() or any(
                weights[name] is not encoded[name] for name in encoded
            ):
                encoded, arrays = weights, encode_tensors(weights)
            content = RecordDict({"arrays": arrays, "config": config})
            messages.append(Message(content, self.federation.sites.get_node_id(site), message_type))
        return messages
