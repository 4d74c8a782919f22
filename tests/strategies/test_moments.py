"""Whole runs of `moments`."""

import numpy as np
import pytest
import torch
from conftest import COLOURS, write_images
from inprocess import EXACT_SUMS, LocalGrid, load_stored, run_app

from fedproj.errors import FedprojError
from fedproj.methods.moments import Moments, solve_head
from fedproj.model.saved import Classifier
from fedproj.tensors import strip_prefix


@pytest.mark.parametrize(
    ("sites", "settings"),
    [
        (1, {"tasks": 1}),
        (2, {"tasks": 6, "partition": "iid"}),
        (3, {"tasks": 2, "partition": "disjoint", "class_order": "shuffled"}),
        (
            5,
            {
                "tasks": 3,
                "partition": "dirichlet",
                "beta": 0.05,
                "class_order": "shuffled",
                "seed": 3,
            },
        ),
        (2, {"tasks": 3, "tune": "first", "rounds": 2}),
        (2, {"tasks": 3, "tune": "first", "rounds": 2, "gain_lr": 0.01}),
    ],
)
def test_with_frozen_prompts_the_secure_sums_give_the_central_head(
    small, swatches, tmp_path, sites, settings
):
    run_app(
        tmp_path, sites, **small | EXACT_SUMS | {"rounds": 0} | settings, strategy="moments", precision="fp32"
    )
    model = Classifier(tmp_path / "model.safetensors")
    assert ("prompts" in model.weights) == ("tune" in settings)
    assert ("gains" in model.weights) == ("gain_lr" in settings)
    files = sorted(swatches.glob("train/*/*"))
    pixels = model.backbone.normalize_images(torch.stack([model.preprocess(file) for file in files]))
    features = model.backbone.extract_features(model.weights, pixels)
    labels = torch.tensor([model.classes.index(file.parent.name) for file in files])
    (moments := Moments.create_empty(6, features.shape[1])).add_batch(features, labels)
    central = solve_head(moments, 0.5)
    for name, value in central.items():
        assert (model.weights[name] - value).norm() < 1e-3 * value.norm()
    predictions = (features @ central["head.weight"].T + central["head.bias"]).argmax(1)
    assert model(model.backbone.denormalize_pixels(pixels)).argmax(1).equal(predictions)


def test_a_single_site_is_warned_that_its_sums_are_visible(small, tmp_path, capsys):
    run_app(tmp_path, 1, **small | {"rounds": 0}, strategy="moments")
    assert capsys.readouterr().out.count("only one site") == 1


def test_a_small_class_stays_out_of_every_sum_and_counts_as_errors(small, tmp_path, capsys):
    data = write_images(tmp_path / "data", [name for name in COLOURS if name != "red"])
    write_images(data, ["red"], train=4)
    results = run_app(tmp_path / "out", **small | {"dataset": data}, strategy="moments")
    assert "fewer than min-class-images=5 new images: 'red'" in capsys.readouterr().out
    assert results["class_recall"] == dict.fromkeys(COLOURS, 100) | {"red": 0}
    memory = strip_prefix("memory", load_stored(tmp_path / "out"))
    assert memory["moments.counts"].tolist() == [12, 12, 12, 12, 0, 12]
    # Standardised tokens and prompts each have a squared length of at most D.
    assert 0 < memory["tokens"][0].trace() <= 60 * 4 * 48


@pytest.mark.parametrize("gain_lr", [0, 0.01])
@pytest.mark.parametrize(("region", "share"), [(1e9, 1), (1e-9, 0)])
def test_the_trust_region_keeps_the_largest_safe_share(small, tmp_path, region, share, gain_lr):
    grid = LocalGrid(2, record=True)
    results = run_app(tmp_path, grid, **small, strategy="moments", trust_region=region, gain_lr=gain_lr)
    assert results["details"]["kept_share"] == {"2": share}
    sent = next(m for r, m, _ in grid.traffic if r.arguments.get("fractions")).content["arrays"]
    before, after = (sent[f"{end}.prompts"].numpy() for end in ("before", "after"))
    assert (before != after).any()
    np.testing.assert_array_equal(load_stored(tmp_path, "model")["prompts"], after if share else before)
    if gain_lr:
        first_gains, later_gains = (sent[f"{end}.gains"].numpy() for end in ("before", "after"))
        assert first_gains.any()
        np.testing.assert_allclose(later_gains, first_gains, atol=1e-7)


def test_a_continued_run_refuses_to_add_gains(small, tmp_path):
    run_app(tmp_path / "first", **small | {"rounds": 1}, strategy="moments", train_per_class=6)
    with pytest.raises(FedprojError, match=r"adapter=prompts does not use 'gain-lr=0\.01'"):
        run_app(tmp_path / "more", continue_from=tmp_path / "first", train_per_class=12, gain_lr=0.01)


def test_gains_have_their_own_rate(small, tmp_path):
    settings = small | {"tasks": 1, "rounds": 1, "batch_size": 8, "local_steps": 2}
    run_app(tmp_path, 1, **settings, strategy="moments", gain_lr=0.001)
    # The head starts at zero, so only the second step has a gradient. It is Adam's, bias-corrected.
    step = 0.001 * (0.1 / (1 - 0.9**2)) / (0.001 / (1 - 0.999**2)) ** 0.5
    assert load_stored(tmp_path, "model")["gains"].abs().max() == pytest.approx(step, rel=0.01)


def test_the_servers_state_does_not_grow_with_the_images(small, tmp_path):
    shapes = []
    for count in (6, 12):
        run_app(tmp_path / str(count), **small, strategy="moments", train_per_class=count)
        shapes.append({name: value.shape for name, value in load_stored(tmp_path / str(count)).items()})
    assert shapes[0] == shapes[1]
