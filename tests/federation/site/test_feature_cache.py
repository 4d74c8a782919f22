"""Passes through the backbone that are spared: by kept test features, and by `local-steps`."""

import re

import pytest
import torch
from inprocess import KilledError, LocalGrid, kill_server_when, run_app

from fedproj.federation.site import feature_cache
from fedproj.model.backbone import Backbone


@pytest.fixture
def passes(monkeypatch):
    """A grid of two sites, and the batches that it has passed through the backbone for each action."""
    seen, actions, features = {}, [], Backbone.extract_features

    def intercept(request, message, deliver):
        actions.append(seen.setdefault(request.action, []))
        reply = deliver()
        actions.pop()
        return reply

    def record_pass(self, weights, pixels, *args, **options):
        if actions:
            actions[-1].append(pixels)
        return features(self, weights, pixels, *args, **options)

    monkeypatch.setattr(Backbone, "extract_features", record_pass)
    return LocalGrid(2, intercept), seen


@pytest.mark.parametrize(
    ("settings", "count"),
    [
        ({"strategy": "linear-probe"}, 24),
        ({"strategy": "moments", "tune": "first", "gain_lr": 0.01}, 24),
        ({"strategy": "moments-personal", "rounds": 0}, 24),
        ({"strategy": "fedvpt", "rounds": 2}, 48),
    ],
)
def test_a_test_image_is_passed_again_only_if_its_features_have_moved(
    small, tmp_path, monkeypatch, passes, settings, count
):
    (grid, seen), settings = passes, small | {"tasks": 3, "rounds": 1, "precision": "fp32"} | settings
    cached = run_app(tmp_path / "kept", grid, **settings)
    assert sum(map(len, seen.pop("evaluate"))) == count
    assert any(tmp_path.glob("kept/sites/*/state/*")) and not any(tmp_path.glob("kept/sites/*/state/test@*"))
    monkeypatch.setattr(feature_cache, "_MAX_VALUE_COUNT", 0)
    uncached = run_app(tmp_path / "afresh", grid, **settings)
    assert sum(map(len, seen["evaluate"])) == 48
    assert (cached["confusion"], cached["accuracy_matrix"]) == (
        uncached["confusion"],
        uncached["accuracy_matrix"],
    )


@pytest.mark.parametrize("task", [1, 2])
def test_cached_features_survive_a_resume_and_are_not_reused_by_a_continued_run(tmp_path, task):
    settings = {"strategy": "moments", "rounds": 0, "image_size": 32, "train_per_class": 8, "tasks": 3}
    uninterrupted = run_app(tmp_path / "whole", **settings, test_per_class=6)
    grid = LocalGrid(
        2, kill_server_when(lambda request: request.action == "evaluate" and request.task.index == task)
    )
    with pytest.raises(KilledError):
        run_app(tmp_path / "resumed", grid, **settings, test_per_class=6)
    assert (
        run_app(tmp_path / "resumed", **settings, test_per_class=6)["confusion"] == uninterrupted["confusion"]
    )
    more = run_app(tmp_path / "more", continue_from=tmp_path / "whole", train_per_class=14, test_per_class=9)
    assert sum(count for _, _, count in more["confusion"]) == 90


def test_local_steps_limits_each_round_and_resamples_its_images(small, tmp_path, passes):
    grid, seen = passes
    run_app(tmp_path, grid, **small | {"tasks": 1}, strategy="linear-probe", batch_size=4, local_steps=3)
    assert [len(batch) for batch in seen["train"]] == [4] * (2 * 2 * 3)
    assert len(torch.cat(seen["train"]).unique(dim=0)) > 2 * 3 * 4


def test_the_time_estimate_excludes_tasks_without_rounds(small, tmp_path, capsys):
    run_app(tmp_path, **small | {"tasks": 3}, strategy="moments", tune="first")
    estimates = re.findall(r"(Task .*): .*, about .*?( of tuning)? left", capsys.readouterr().out)
    assert estimates == [("Task 1/3, round 1/2", " of tuning"), ("Task 2/3 done", "")]
