"""Everything that a site releases under `epsilon`, and its ledger of what it has spent."""

import functools
import math
from collections import Counter, defaultdict
from collections.abc import Callable
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from fedproj.data.images import ImageSet
from fedproj.data.names import get_class_key
from fedproj.federation.protocol import DataInfo, Reply
from fedproj.privacy.noise import draw_gaussian
from fedproj.results.files import LEDGER_FILE
from fedproj.storage import read_json, write_json
from fedproj.tensors import StateDict, load_tensors, save_tensors
from fedproj.training.private_steps import PrivateSteps

if TYPE_CHECKING:
    from fedproj.federation.client import Client
    from fedproj.federation.site.site import Site

_COUNTS_FILE, _RELEASES_DIRECTORY = "released-counts.json", "releases"


class PrivateReleases:
    """Each release is stored before it is sent, so a repeated request spends nothing more."""

    def __init__(self, site: "Site") -> None:
        self._site, self._budget = site, site.settings.get_budget()

    def describe_data(self, exact: DataInfo, public_classes: list[str] | None) -> DataInfo:
        """Return the handshake's facts, all derived from noisy class counts."""
        if not (self._site.directory / _COUNTS_FILE).exists():
            self._enter_in_ledger()
            write_json(self._site.directory / _COUNTS_FILE, self._draw_class_counts(public_classes))
        counts, old_keys = self._class_counts, {*map(get_class_key, self._site.request.task.classes)}
        total = max(0, round(sum(counts.values())))
        backlog = max(
            0, round(sum(count for name, count in counts.items() if get_class_key(name) in old_keys))
        )
        return DataInfo(
            classes=sorted(counts),
            train_images=total,
            new_images=total,
            backlog_images=backlog,
            has_history=exact.has_history,
        )

    def get_unit_weights(self, images: ImageSet) -> Tensor:
        """Return a weight for each image, such that those of one unit sum to at most 1 over the whole run."""
        units = self._site.data.manifest.units
        sizes = Counter(units.values())
        return torch.tensor(
            [1 / sizes[units[key]] if key in units else 1 for key in images.keys], dtype=torch.float64
        )

    def release_once(self, name: str, compute: Callable[[], StateDict]) -> StateDict:
        """Return the noisy values that `compute` gave when `name` was first requested in this round."""
        request, directory = self._site.request, self._site.directory / _RELEASES_DIRECTORY
        prefix = f"{request.task.index}-{request.round}-"
        if not (file := directory / f"{prefix}{name}.safetensors").exists():
            for earlier in directory.glob("*.safetensors"):
                if not earlier.name.startswith(prefix):  # a checkpoint covers it
                    earlier.unlink()
            save_tensors(file, compute())
        return load_tensors(file)[0]

    def train_privately(self, client: "Client", received: StateDict) -> Reply:
        """Take a round's steps of DP-SGD. The noisy counts give their number and the reply's weight."""
        settings, task = client.settings, client.task
        keys = {*map(get_class_key, task.classes[task.old_class_count :])}
        unit_count = round(
            sum(count for name, count in self._class_counts.items() if get_class_key(name) in keys)
        )
        if unit_count < 1:
            return Reply(received)
        rows_by_unit = defaultdict(list)  # a unit takes part only in the task of its main class
        for row, key in enumerate(client.images.keys):
            if get_class_key(self._main_classes[unit := self._get_unit(key)]) in keys:
                rows_by_unit[unit].append(row)
        sample_rate = min(1, settings.batch_size / unit_count)
        step_count = settings.local_epochs * math.ceil(1 / sample_rate)
        step_count = min(step_count, settings.local_steps or step_count)
        multiplier = self._budget.find_noise_multiplier(sample_rate, step_count * settings.rounds)
        steps = PrivateSteps(
            sample_rate, step_count, multiplier, settings.clip_norm, min(settings.batch_size, unit_count)
        )

        def train() -> StateDict:
            units = [client.images[torch.tensor(rows)] for rows in rows_by_unit.values()]
            return client.trainer.fit_privately(received, units, client.loss, steps, client.round)

        return Reply(self.release_once("train", train), unit_count)

    def evaluate_privately(
        self, client: "Client", received: StateDict, task_sizes: list[int], evaluation_count: int
    ) -> Reply:
        """Return the noisy numbers of correct and incorrect test units of each task."""

        def evaluate() -> StateDict:
            test, predictions = client.predict_test_images(received)
            shared = set(self._site.data.manifest.shared)  # such a unit has spent its budget in training
            weights = self.get_unit_weights(test) * torch.tensor([key not in shared for key in test.keys])
            tasks = torch.repeat_interleave(torch.tensor(task_sizes))[test.labels]
            counts = torch.zeros(len(task_sizes), 2, dtype=torch.float64)
            counts.index_put_((tasks, (predictions != test.labels).long()), weights, accumulate=True)
            deviation = self._budget.get_evaluation_deviation(evaluation_count, self._site.request.is_last)
            return {"task_counts": counts + deviation * draw_gaussian(counts.shape)}

        return Reply(self.release_once("evaluate", evaluate))

    @functools.cached_property
    def _class_counts(self) -> dict[str, float]:
        return read_json(self._site.directory / _COUNTS_FILE)

    @functools.cached_property
    def _main_classes(self) -> dict[str, str]:
        """The most frequent class of each unit that has new training images."""
        labels: dict[str, Counter[str]] = defaultdict(Counter)
        for key, label in self._site.data.manifest.list_new_samples():
            labels[self._get_unit(key)][label] += 1
        return {
            unit: min(counts, key=lambda label: (-counts[label], label)) for unit, counts in labels.items()
        }

    def _get_unit(self, key: str) -> str:
        return self._site.data.manifest.units.get(key, key)

    def _draw_class_counts(self, public_classes: list[str] | None) -> dict[str, float]:
        """Count the units by main class. Only public names, or those over the threshold, are released."""
        counts = Counter(self._main_classes.values())
        if public_classes is not None:
            by_key = Counter(map(get_class_key, counts.elements()))
            counts = Counter({name: by_key[get_class_key(name)] for name in public_classes})
        noise = (self._budget.count_deviation * draw_gaussian((len(counts),))).tolist()
        noisy = {name: counts[name] + each for name, each in zip(sorted(counts), noise, strict=True)}
        threshold = self._budget.class_threshold if public_classes is None else -math.inf
        return {name: count for name, count in noisy.items() if count > threshold}

    def _enter_in_ledger(self) -> None:
        file, run_id = self._site.lasting_directory / LEDGER_FILE, self._site.request.run.id
        runs = read_json(file)["runs"] if file.exists() else []
        runs.append({"id": run_id, "epsilon": self._budget.epsilon, "delta": self._budget.delta})
        totals = {key: sum(run[key] for run in runs) for key in ("epsilon", "delta")}
        write_json(file, totals | {"runs": runs})
