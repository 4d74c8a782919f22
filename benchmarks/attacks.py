"""Attacks on the real messages and files of a run in this process."""

import contextlib
import io
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from flwr.app import Message
from sklearn.metrics import roc_auc_score
from torch import Tensor

import client_app
import fedproj
from benchmarks.features import extract_file_features
from fedproj.federation.local_grid import LocalGrid
from fedproj.federation.protocol import Reply, Request, messages
from fedproj.federation.server.main import serve_run
from fedproj.methods.moments import unpack_triangle
from fedproj.model.heads import compute_logits, drop_output_layers
from fedproj.privacy import masking
from fedproj.storage import read_json
from fedproj.tensors import StateDict, filter_by_prefix, load_tensors, strip_prefix

_RIDGES = (1e-4, 0.01, 0.1, 0.3, 1, 3)


class Exchange(NamedTuple):
    """A request with its tensors, and the reply."""

    request: Request
    sent: StateDict
    reply: Reply


class RecordedRun(LocalGrid):
    """Completes a simulation with `settings`, and keeps every message."""

    def __init__(self, settings: dict[str, Any]) -> None:
        super().__init__(client_app.app, int(settings["clients"]))
        self.exchanges: list[Exchange] = []
        with contextlib.redirect_stdout(io.StringIO()):
            self.directory = serve_run(self, settings)
        self.results, self.model = read_json(self.directory / "results.json"), fedproj.load(self.directory)

    def deliver_message(self, message: Message) -> Message | None:
        reply = super().deliver_message(message)
        assert reply
        sent = messages.decode_tensors(messages.get_arrays(message))
        self.exchanges.append(Exchange(messages.read_request(message), sent, messages.read_reply(reply)))
        return reply

    def list_exchanges(self, action: str) -> list[Exchange]:
        """Return the exchanges of `action`, in order."""
        return [each for each in self.exchanges if each.request.action == action]

    def open_sum(self, step: int) -> StateDict:
        """Return the total of the secure sum in exchange `step`, as the server computes it."""
        replies = [each.reply.tensors for each in self.exchanges if each.request.step == step]
        total = {name: torch.stack([each[name] for each in replies]).sum(dim=0) for name in replies[0]}
        for each in self.list_exchanges("unmask"):
            if each.request.step == step + 1:
                masking.add_mask(total, bytes.fromhex(each.reply.metadata["seed"]), -1)
        return masking.decode_fixed_point(total)

    def extract_features(
        self, weights: StateDict, split: str, classes: list[str], site: str = "*"
    ) -> tuple[Tensor, Tensor]:
        """Return the features and labels of the sites' `train` or `test` images of `classes`."""
        manifests = sorted(self.directory.glob(f"sites/{site}/images.json"))
        samples = [
            (key, label) for file in manifests for key, label in read_json(file)[split] if label in classes
        ]
        files = [Path(self.results["settings"]["dataset"], key) for key, _ in samples]
        features = extract_file_features(self.model.backbone, weights, files).double()
        return features, torch.tensor([classes.index(label) for _, label in samples])


def recover_features(run: RecordedRun, site: str, label: str) -> float:
    """Return the best cosine between the only image of `label` at `site` and a row of its first update."""
    _, sent, reply = next(each for each in run.list_exchanges("train") if each.request.site == site)
    features, _ = run.extract_features(drop_output_layers(sent), "train", [label], site)
    rows = reply.tensors["head.weight"].double() - sent["head.weight"]
    return float(F.cosine_similarity(rows, features).abs().max())


def attack_checkpoint(run: RecordedRun) -> float:
    """Return the membership AUC from the final checkpoint's moments and head."""
    moments = strip_prefix("memory.moments", load_tensors(run.directory / "checkpoint.safetensors")[0])
    features, labels, is_member = _load_candidates(
        run, drop_output_layers(run.model.weights), run.model.classes
    )
    means = moments["sums"] / moments["counts"].clamp(min=1)[:, None]
    logits = compute_logits(run.model.weights, features.float())
    scores = [
        *_score_membership(moments["gram"], means, moments["counts"], features, labels),
        -F.cross_entropy(logits, labels, reduction="none"),
    ]
    return _find_best_auc(scores, is_member)


def attack_task_totals(run: RecordedRun) -> float:
    """Return the mean membership AUC from each task's own total, which a server could keep."""
    aucs = []
    for step, (request, sent, _) in {
        each.request.step: each for each in run.list_exchanges("sum_moments")
    }.items():
        total, classes = (
            run.open_sum(step),
            [
                name
                for name, is_admitted in zip(request.task.classes, sent["admitted"], strict=True)
                if is_admitted
            ],
        )
        features, labels, is_member = _load_candidates(run, strip_prefix("after", sent), classes)
        means = total["sums"] / total["counts"][:, None]
        aucs.append(
            _find_best_auc(
                [
                    *_score_membership(
                        unpack_triangle(total["gram"]), means, total["counts"], features, labels
                    )
                ],
                is_member,
            )
        )
    return sum(aucs) / len(aucs)


def attack_other_site(run: RecordedRun, attacker: str, victim: str) -> float:
    """Return the AUC with which a site of `moments-personal` finds another's images in what it is sent."""
    sent = next(
        each.sent for each in reversed(run.list_exchanges("evaluate")) if each.request.site == attacker
    )
    pooled, classes, readout = (
        strip_prefix("pooled", sent),
        run.model.classes,
        filter_by_prefix(sent, ["readout"]),
    )
    means, counts, covariance = pooled["means"], pooled["counts"], unpack_triangle(pooled["covariance"])
    covariance -= torch.linalg.eigvalsh(covariance)[0] * torch.eye(len(covariance))  # the shrinkage
    own, own_labels = run.extract_features(readout, "train", classes, attacker)
    gram = counts.sum() * covariance + means.T @ (counts[:, None] * means) - own.T @ own
    membership = F.one_hot(own_labels, len(classes)).T.double()
    other_counts = counts - membership.sum(dim=1)
    other_means = (counts[:, None] * means - membership @ own) / other_counts.clamp(min=1)[:, None]
    features, labels, is_member = _load_candidates(run, readout, classes, victim)
    return _find_best_auc([*_score_membership(gram, other_means, other_counts, features, labels)], is_member)


def _load_candidates(
    run: RecordedRun, weights: StateDict, classes: list[str], site: str = "*"
) -> tuple[Tensor, Tensor, Tensor]:
    members, others = (
        run.extract_features(weights, "train", classes, site),
        run.extract_features(weights, "test", classes),
    )
    features, labels = map(torch.cat, zip(members, others, strict=True))
    return features, labels, torch.arange(len(labels)) < len(members[1])


def _score_membership(
    gram: Tensor, means: Tensor, counts: Tensor, features: Tensor, labels: Tensor
) -> Iterator[Tensor]:
    """Yield -x'(S + r I)^-1 x, plain and divided by x'x, about the overall mean and the class's mean."""
    mean = counts @ means / counts.sum()
    total_scatter, within_scatter = (
        gram - counts.sum() * torch.outer(mean, mean),
        gram - means.T @ (counts[:, None] * means),
    )
    for scatter, residuals in ((total_scatter, features - mean), (within_scatter, features - means[labels])):
        eigenvalues, eigenvectors = torch.linalg.eigh(scatter)
        eigenvalues, squares = eigenvalues.clamp(min=0), (residuals @ eigenvectors).square()
        for ridge in _RIDGES:
            distances = (squares / (eigenvalues + ridge * eigenvalues.mean())).sum(dim=1)
            yield from (-distances, -distances / squares.sum(dim=1).clamp(min=1e-12))


def _find_best_auc(scores: list[Tensor], is_member: Tensor) -> float:
    return max(float(roc_auc_score(is_member, each)) for each in scores)
