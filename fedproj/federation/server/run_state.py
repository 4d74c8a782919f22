"""The owner of all that the server must remember of a run, apart from tensors. Each checkpoint holds it."""

import itertools
from collections.abc import Collection
from typing import Any, Self

from pydantic import AliasChoices, BaseModel, Field, model_validator

from fedproj.data.options import VERSION_1_PREPROCESSING, Preprocessing
from fedproj.data.schedule import Task
from fedproj.federation.protocol import Ancestor, ClientInfo, RunIdentity
from fedproj.results.run_results import ClientFailure, LineageEntry, Privacy, RunResults, SiteScore


def _declare_renamed_field(name: str, name_until_format_3: str, **options: Any) -> Any:
    return Field(validation_alias=AliasChoices(name, name_until_format_3), **options)


class RunState(BaseModel):
    """A run's position and results. Only the methods of this class change its fields."""

    run: RunIdentity
    parent: RunIdentity | None = None
    results: RunResults = _declare_renamed_field("results", "record")
    backbone_fingerprint: str = _declare_renamed_field("backbone_fingerprint", "backbone")
    requested_settings: dict[str, Any] = _declare_renamed_field("requested_settings", "requested")
    """The settings before those that depend on the sites were filled in."""
    preprocessing: Preprocessing = VERSION_1_PREPROCESSING
    has_parent_split: bool = False
    """Whether the settings draw the same split as those of the run that this one continues."""
    task: int = 0
    round: int | None = None
    """The index of the current task, and the number of its completed rounds; None until it has begun."""
    is_revisit: bool = False
    step: int = 0
    checkpoint_step: int = _declare_renamed_field("checkpoint_step", "checkpointed", default=0)
    """The number of the last exchange, and of the last that a checkpoint covers."""
    parcel_sites: list[str] = _declare_renamed_field("parcel_sites", "has_parcel", default=[])
    idle_sites: list[str] = []
    """The sites that hold this task's parcel, and those that have no images to train on in this task."""
    excluded_classes: list[str] | None = None
    """The classes under `min-class-images`; None until the sites' images have been counted."""
    current_task: Task = Field(default=Task(0, (), 0), exclude=True)
    current_round: int = Field(default=0, exclude=True)
    """What requests refer to. Before the first task begins, the classes are those of earlier runs."""

    @classmethod
    def create_new(
        cls,
        identity: RunIdentity,
        table: dict[str, Any],
        backbone_fingerprint: str,
        preprocessing: Preprocessing = VERSION_1_PREPROCESSING,
    ) -> Self:
        """Return the state of a run that has no parent."""
        results = RunResults(settings=table, lineage=[LineageEntry(id=identity.id, out=identity.out)])
        return cls(
            run=identity,
            results=results,
            backbone_fingerprint=backbone_fingerprint,
            requested_settings=table,
            preprocessing=preprocessing,
        )

    @property
    def classes(self) -> list[str]:
        """The classes of all planned tasks."""
        return [*itertools.chain(*self.results.tasks)]

    @property
    def lineage_entry(self) -> LineageEntry:
        """This run's entry in the lineage."""
        return self.results.lineage[-1]

    @property
    def later_task_count(self) -> int:
        """The number of tasks after the current one."""
        return len(self.results.tasks) - self.current_task.index - 1

    def list_ancestors(self) -> list[Ancestor]:
        """Return what sites need to know of the runs before this one."""
        return [
            Ancestor(
                id=run.id,
                out=run.out,
                sites=tuple(run.sites),
                deferred_classes=tuple(run.deferred_classes),
                has_same_split=self.has_parent_split,
            )
            for run in self.results.lineage[:-1]
        ]

    # Starting.

    def begin_continuation(self, identity: RunIdentity, table: dict[str, Any]) -> None:
        """Turn a finished run's state into that of the run that continues it with the settings `table`."""
        self.lineage_entry.out = table["continue-from"]  # the parent may have been moved
        self.parent = self.run.model_copy(update={"out": table["continue-from"]})
        self.run = identity.model_copy(update={"first_task": self.task})
        self.has_parent_split = (
            self.preprocessing.version > 1
            and not table["accept-changes"]
            and all(self.requested_settings[key] == table[key] for key in ("seed", "test-share"))
        )
        self.requested_settings, self.excluded_classes = table, None
        self.results.begin_continuation(
            LineageEntry(id=identity.id, out=identity.out, first_task=self.task + 1)
        )

    def begin_session(self, out: str) -> None:
        """Prepare for the handshake. `out` differs from the stored one if the run has been moved."""
        self.run, self.lineage_entry.out = self.run.model_copy(update={"out": out}), out
        self.current_task = Task(self.task, tuple(self.classes), len(self.classes))

    def add_site(self, site: ClientInfo) -> None:
        """Enter a site that has completed the handshake, perhaps not for the first time."""
        results, entry = self.results, self.lineage_entry
        score = SiteScore(
            accuracy=results.sites[site.name].accuracy if site.name in results.sites else None,
            train_images=site.train_images,
            test_images=site.test_images,
            **site.summary.model_dump(),
        )
        results.sites = dict(sorted((results.sites | {site.name: score}).items()))
        entry.sites = dict(sorted(({site.name: site.new_images} | entry.sites).items()))
        entry.train_images = sum(each.train_images for each in results.sites.values())

    def set_preprocessing(self, preprocessing: Preprocessing) -> None:
        """Store the preprocessing that was negotiated with the sites."""
        self.results.preprocessing = self.preprocessing = preprocessing

    def set_privacy(self, privacy: Privacy) -> None:
        """Enter the run's protections in the results."""
        self.results.privacy = privacy

    def record_clear_updates(self, reason: str) -> None:
        """Record that the server sees single sites' updates."""
        self.set_privacy(
            self.results.privacy.model_copy(
                update={"secure_aggregation": False, "clear_update_reason": reason}
            )
        )

    def exclude_classes(self, excluded: Collection[str], admitted: Collection[str]) -> None:
        """Record which classes have fewer new images than `min-class-images`, and which have enough."""
        self.excluded_classes = sorted(excluded)
        if earlier := self.results.details.get("small_classes"):
            self.results.details["small_classes"] = sorted({*earlier} - {*admitted})
        self.defer_classes(excluded)

    def discard_backlog(self, sites: Collection[ClientInfo]) -> None:
        """Record that the new images of old classes are not learnt."""
        self.lineage_entry.sites |= {site.name: site.new_images - site.backlog_images for site in sites}

    def add_tasks(self, tasks: list[list[str]]) -> None:
        """Append `tasks`. If there are none, repeat the last task for its new images."""
        self.results.tasks += tasks
        self.is_revisit = not tasks
        if self.is_revisit:
            self.task -= 1
            self.run = self.run.model_copy(update={"first_task": self.task})
            self.lineage_entry.first_task = self.task + 1

    def record_settings(self, table: dict[str, Any]) -> None:
        """Enter the settings in the results, with the numbers of tasks and sites that were found."""
        self.results.settings = table | {"tasks": len(self.results.tasks), "clients": len(self.results.sites)}

    # Exchanges.

    def begin_exchange(self) -> None:
        """Number the next exchange."""
        self.step += 1

    def rewind_exchanges(self, step: int) -> None:
        """Number the exchanges from `step` again, which makes the sites discard the state that they wrote."""
        self.step = step

    def add_traffic(self, download_bytes: int, upload_bytes: int) -> None:
        """Count the bytes of a request and its reply."""
        self.results.download_bytes += download_bytes
        self.results.upload_bytes += upload_bytes

    def add_failure(self, site: str, action: str, cause: str) -> None:
        """Record that `site` was excluded from an exchange."""
        failure = ClientFailure(
            site=site, task=self.current_task.index + 1, round=self.current_round, action=action, cause=cause
        )
        self.results.missing.append(failure)

    def forget_retried_failures(self, start: int, recovered_sites: Collection[str]) -> None:
        """Of the failures from index `start` on, keep one for each site that is not in `recovered_sites`."""
        failures = self.results.missing
        failures[start:] = {
            each.site: each for each in failures[start:] if each.site not in recovered_sites
        }.values()

    def add_parcel_site(self, site: str) -> None:
        """Record that `site` holds this task's parcel."""
        self.parcel_sites.append(site)

    # The task loop.

    def enter_task(self) -> None:
        """Make `task` the current task, at its last completed round."""
        self.current_task = Task.from_schedule(self.results.tasks, self.task, self.is_revisit)
        self.current_round = self.round or 0

    def begin_rounds(self) -> None:
        """Record that the strategy has prepared the current task."""
        self.round, self.parcel_sites, self.idle_sites = 0, [], []
        self.results.loss[self.task :] = [[]]

    def begin_round(self) -> None:
        """Advance to the next round."""
        self.current_round += 1

    def end_round(self, loss: float | None, idle_sites: Collection[str]) -> None:
        """Record the current round as completed."""
        self.results.loss[-1].append(loss)
        self.round, self.idle_sites = self.current_round, sorted({*self.idle_sites, *idle_sites})

    def defer_classes(self, classes: Collection[str]) -> None:
        """Record that the new images of `classes` were not learnt. A continued run offers them again."""
        self.lineage_entry.deferred_classes = sorted({*self.lineage_entry.deferred_classes, *classes})
        if classes:
            details = self.results.details
            details["small_classes"] = sorted({*details.get("small_classes", []), *classes})

    def end_task(self) -> None:
        """Record the current task as completed."""
        self.task, self.round = self.task + 1, None

    def prepare_checkpoint(self, seconds: float) -> None:
        """Record that a checkpoint covers all exchanges so far, after `seconds` of this run."""
        self.checkpoint_step = self.step
        self.results.seconds = self.lineage_entry.seconds = seconds
        self.lineage_entry.final_accuracy = self.results.final_accuracy

    def end_run(self) -> None:
        """Record the run as completed."""
        self.results.status = "completed"

    @model_validator(mode="after")
    def _migrate_lineage(self) -> Self:
        """Formats 1 and 2 store no lineage, and of the earlier runs only the parent's id and directory."""
        if not self.results.lineage:
            sites = {name: site.train_images for name, site in self.results.sites.items()}
            runs = [self.parent, self.run] if self.parent else [self.run]
            self.results.lineage = [
                LineageEntry(id=run.id, out=run.out, first_task=run.first_task + 1) for run in runs
            ]
            entry = self.lineage_entry
            entry.sites, entry.train_images = sites, sum(sites.values())
            entry.final_accuracy, entry.seconds = self.results.final_accuracy, self.results.seconds
        return self
