"""TPPR's parts, seen in the messages of whole runs."""

import math

import pytest
import torch
import torch.nn.functional as F
from inprocess import CLEAR_UPDATES, LocalGrid, assert_identical, list_exchanges, load_stored, run_app

from clients.replay import ReplayClient
from fedproj.tensors import compute_weighted_mean

ALL_OFF = {
    "bounding_weight": 0,
    "distillation": False,
    "projection": "none",
    "round_replay": 0,
    "task_replay": 0,
    "balance": False,
}


@pytest.fixture(scope="module")
def recorded_run(small, tmp_path_factory):
    out, grid = tmp_path_factory.mktemp("tppr"), LocalGrid(2, record=True)
    results = run_app(
        out, grid, **small | CLEAR_UPDATES, weight_decay=0.01, round_replay=0.25, task_replay=0.4
    )
    return out, [each for each in list_exchanges(grid, "train") if each[0].task.index == 1], results


def measure_protected_share(change, basis):
    return float((change @ basis).norm() / change.norm())


def test_in_variant_ii_a_tasks_total_change_is_orthogonal_to_the_protected_space(recorded_run):
    out, ((_, first, parcel, _), *_), _ = recorded_run
    assert 0 < parcel["basis"].shape[-1] < 192
    assert (
        measure_protected_share(load_stored(out)["model.prompts"] - first["prompts"], parcel["basis"]) < 1e-4
    )


def test_in_variant_i_only_the_new_tasks_gradient_is_projected(small, tmp_path):
    for distillation in (False, True):
        out, grid = tmp_path / str(distillation), LocalGrid(2, record=True)
        run_app(out, grid, **small, projection="I", optimizer="sgd", distillation=distillation)
        _, first, parcel, _ = next(e for e in list_exchanges(grid, "train") if e[0].task.index == 1)
        share = measure_protected_share(load_stored(out)["model.prompts"] - first["prompts"], parcel["basis"])
        assert share > 0.01 if distillation else share < 1e-3


def test_synthetic_images_go_to_each_site_once_a_task(recorded_run):
    parcels = [(request.site, request.round, parcel) for request, _, parcel, _ in recorded_run[1] if parcel]
    assert sorted(each[:2] for each in parcels) == [("site-0", 1), ("site-1", 1)]
    assert parcels[0][2].keys() == {"anchors", "basis", "images", "logits", "mapped"}
    assert parcels[0][2]["images"].shape == (3 * 2, 3, 16, 16)


def test_prompts_are_replayed_within_and_between_tasks(recorded_run):
    out, messages, _ = recorded_run
    prompts = start = messages[0][1]["prompts"]
    for number in (1, 2):
        replies = [reply for request, *_, reply in messages if request.round == number]
        mean = compute_weighted_mean([r.tensors for r in replies], [r.examples for r in replies])
        prompts = 0.75 * mean["prompts"] + 0.25 * prompts
    torch.testing.assert_close(load_stored(out)["model.prompts"], 0.6 * prompts + 0.4 * start)


def test_label_texts_are_in_the_results_and_the_heads_rows_are_balanced(recorded_run):
    assert recorded_run[2]["details"]["label_texts"]["dark_green"] == "dark green"
    lengths = load_stored(recorded_run[0])["model.head.weight"].norm(dim=1)
    torch.testing.assert_close(lengths, lengths[:1].expand(6))


def test_eq_3_and_5_as_a_site_computes_them(small, tmp_path, monkeypatch):
    original, checked = ReplayClient.loss, []

    def loss(self, weights, batch):
        actual = original(self, weights, batch)
        if self.task.old_class_count:
            real = self.backbone.extract_features(weights, batch.images)
            fake = self.backbone.extract_features(
                weights, self.backbone.normalize_images(self.parcel["images"])
            )
            head, mapper = (
                weights["head.weight"],
                (weights["mapper.weight"], weights["mapper.bias"]),
            )
            errors = (F.linear(real, *mapper) - self.parcel["anchors"][batch.labels - 3]).square().mean(1)
            current = (
                F.cross_entropy(real @ head[3:].T, batch.labels - 3) + 5 * (errors - 0.015).relu().mean()
            )
            target = (self.parcel["logits"] / 2).softmax(1)
            kl = (target * (target.log() - (fake @ head.T / 2).log_softmax(1)[:, :3])).sum(1).mean()
            previous = 4 * kl + F.mse_loss(F.linear(fake, *mapper), self.parcel["mapped"])
            kappa = math.log2(3 / 2 + 1)  # and delta is 1
            expected = current + kappa * 0.4 / ((1 + 1 / kappa) * 0.2) * previous
            checked.append((actual.item(), expected.item()))
        return actual

    monkeypatch.setattr(ReplayClient, "loss", loss)
    run_app(tmp_path, **small, precision="fp32", previous_weight=0.4)
    assert len(checked) == 8
    for actual, expected in checked:
        assert actual == pytest.approx(expected, rel=1e-3)


def test_tppr_with_every_component_disabled_equals_fedvpt_deep(small, tmp_path):
    run_app(tmp_path / "off", **small, **ALL_OFF)
    run_app(tmp_path / "baseline", **small, strategy="fedvpt-deep")
    assert_identical(load_stored(tmp_path / "off", "model"), load_stored(tmp_path / "baseline", "model"))


def test_a_task_of_one_class_is_learnt(small, tmp_path):
    results = run_app(tmp_path, **small | {"tasks": 5, "rounds": 3})
    assert [len(task) for task in results["tasks"]] == [2, 1, 1, 1, 1]
    assert [row[-1] for row in results["accuracy_matrix"][1:]] == [100] * 4


def test_the_solved_head_is_an_option(small, tmp_path):
    assert run_app(tmp_path, **small, solved_head=True)["final_accuracy"] > 90
    assert "head.bias" in load_stored(tmp_path, "model")


def test_another_seed_gives_another_model(recorded_run, small, tmp_path):
    run_app(tmp_path, **small, weight_decay=0.01, round_replay=0.25, task_replay=0.4, seed=1)
    assert not load_stored(tmp_path)["model.prompts"].equal(load_stored(recorded_run[0])["model.prompts"])


def test_a_first_task_of_one_class_does_not_zero_later_head_rows(small, tmp_path):
    results = run_app(tmp_path, **small | {"tasks": 6, "rounds": 3, "train_per_class": 6})
    assert [row[-1] for row in results["accuracy_matrix"]] == [100] * 6
