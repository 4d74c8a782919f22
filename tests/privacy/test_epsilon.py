"""Differential privacy: calibration, sensitivities, and what leaves a site under `epsilon`."""

import math

import pytest
import torch
from conftest import COLOURS, write_images
from hypothesis import given
from inprocess import KilledError, LocalGrid, list_exchanges, load_stored, run_app
from opacus.accountants import PRVAccountant
from properties import seeded, seeds
from scipy import stats

import fedproj
from fedproj.errors import FedprojError
from fedproj.methods.moments import pack_triangle
from fedproj.methods.private_moments import Deviations, sum_bounded_moments, sum_directions
from fedproj.privacy.accounting import Budget
from fedproj.storage import read_json
from fedproj.training.private_steps import PrivateSteps


@pytest.fixture(scope="module")
def private(small, tmp_path_factory):
    directory = tmp_path_factory.mktemp("private")
    (order := directory / "order.txt").write_text("\n".join(COLOURS))
    data = write_images(directory / "data", train=60, test=20)
    return small | {"dataset": data, "class_order": order, "strategy": "moments", "rounds": 0, "epsilon": 8}


@pytest.mark.parametrize(("epsilon", "sigma"), [(1, 3.7306), (8, 0.6002)])
def test_sigma_is_the_analytic_gaussian_mechanisms(epsilon, sigma):
    assert Budget(epsilon, 1e-5, has_public_classes=True).sigma == pytest.approx(sigma, rel=1e-3)


@pytest.mark.parametrize("has_public_classes", [False, True])
@pytest.mark.parametrize("image_count", [100, 10**6])
def test_the_shares_of_a_training_unit_and_of_a_test_unit_each_sum_to_one(has_public_classes, image_count):
    budget = Budget(2, 1e-5, has_public_classes)
    deviations = Deviations.divide_budget(budget.training_deviation, image_count, 768)
    training = [
        budget.count_deviation,
        deviations.sums,
        deviations.counts,
        deviations.gram * 2**0.5 or math.inf,
    ]
    test = [budget.get_evaluation_deviation(4, is_final) for is_final in (False, False, False, True)]
    assert [sum((budget.sigma / each) ** 2 for each in side) for side in (training, test)] == pytest.approx(
        [1, 1]
    )
    assert stats.norm.sf(budget.class_threshold, 1, budget.count_deviation) == pytest.approx(0.5e-5)


def test_another_accountant_confirms_the_budget_of_dp_sgd():
    budget, accountant = Budget(4, 1e-5, has_public_classes=True), PRVAccountant()
    accountant.history = [(budget.count_deviation, 1.0, 1), (budget.find_noise_multiplier(0.1, 50), 0.1, 50)]
    assert 3.2 < accountant.get_epsilon(1e-5) <= 4


@seeded
@given(seeds)
def test_no_unit_exceeds_the_sensitivities(seed):
    torch.manual_seed(seed)
    size = seed % 4 + 1
    features, weights = torch.randn(size, 6) * 10.0 ** (seed % 9 - 4), torch.ones(size).double() / size
    sums = sum_bounded_moments(features, torch.randint(3, (size,)), weights, torch.randn(6), 3)
    norms = [
        sum_directions(features, weights)["directions"],
        sums["sums"],
        sums["counts"],
        pack_triangle(sums["gram"]) * 2**0.5,
    ]
    assert all(each.norm() <= 1 + 1e-9 for each in norms)


def test_dp_sgd_clips_each_gradient_jointly_and_adds_its_noise():
    parameters = [torch.zeros(20_000, requires_grad=True), torch.zeros(1, requires_grad=True)]
    losses = (3 * scale * parameters[0][0] + 4 * scale * parameters[1][0] for scale in (1, 0.01))
    PrivateSteps(0.5, 1, 0, clip_norm=1, expected_batch_size=2).set_gradients(parameters, losses)
    assert [float(each.grad[0]) for each in parameters] == pytest.approx([0.63 / 2, 0.84 / 2], rel=1e-4)
    PrivateSteps(0.5, 1, 3, clip_norm=2, expected_batch_size=4).set_gradients(parameters, [])
    assert parameters[0].grad.std() == pytest.approx(3 * 2 / 4, rel=0.03)


@pytest.mark.parametrize("method", [{}, {"strategy": "linear-probe", "rounds": 3, "tasks": 1}])
def test_a_private_run_learns_and_releases_no_exact_figure(private, tmp_path, method):
    results = run_app(tmp_path, grid := LocalGrid(2, record=True), **private | method, with_report=True)
    files = sorted(private["dataset"].glob("test/*/*"))
    predictions = fedproj.load(tmp_path).predict(files)
    assert (
        sum(label == file.parent.name for file, (label, _) in zip(files, predictions, strict=True)) > 60
    )  # of 120
    assert (results["privacy"]["epsilon"], results["privacy"]["delta"]) == (8, 1e-5)
    assert (results["confusion"], {loss for task in results["loss"] for loss in task} - {None}) == ([], set())
    assert "differentially private at epsilon 8" in (tmp_path / "report.html").read_text(encoding="utf-8")
    for exchange in list_exchanges(grid, "handshake"):
        info = exchange.reply.metadata
        assert (info["classes"], info["test_images"], info["present_classes"]) == (sorted(COLOURS), 0, [])
    counts = list_exchanges(grid, "evaluate")[-1].reply.tensors["task_counts"]
    assert not (counts == counts.round()).any()


def test_the_noise_does_not_follow_the_seed_but_a_resume_repeats_it(private, tmp_path):
    def kill_after_one_evaluation(request, message, deliver):
        if list_exchanges(first, "evaluate"):
            raise KilledError
        return deliver()

    first = LocalGrid(2, kill_after_one_evaluation, record=True)
    with pytest.raises(KilledError):
        run_app(tmp_path / "resumed", first, **private)
    run_app(tmp_path / "resumed", second := LocalGrid(2, record=True), **private)
    run_app(tmp_path / "other", third := LocalGrid(2, record=True), **private)
    heads = [list_exchanges(grid, "evaluate")[0].sent["head.weight"] for grid in (first, second, third)]
    assert heads[0].equal(heads[1]) and not heads[0].equal(heads[2])
    assert len(read_json(tmp_path / "resumed/sites/site-0/privacy-ledger.json")["runs"]) == 1


def test_without_a_class_file_a_rare_class_is_never_named(private, tmp_path):
    data = write_images(write_images(tmp_path / "data", ["blue", "pink"], train=80), ["red"], train=1)
    grid = LocalGrid(2, record=True)
    results = run_app(
        tmp_path / "run", grid, **private | {"dataset": data, "class_order": "sorted", "tasks": 1}
    )
    assert results["tasks"] == [["blue", "pink"]]
    assert not any("'red'" in str(each.reply.metadata) for each in list_exchanges(grid, "handshake"))


def test_a_group_counts_as_one_unit(private, tmp_path):
    run_app(tmp_path, **private | {"tasks": 1, "epsilon": 100}, group_by=r"(?:train|test)/\w+/secret-0-\d")
    assert load_stored(tmp_path)["memory.private.counts"].tolist() == pytest.approx([6] * 6, abs=3.5)


def test_the_budget_adds_up_in_the_results_and_in_the_ledger(private, tmp_path):
    run_app(tmp_path / "first", **private, train_per_class=30)
    results = run_app(tmp_path / "second", continue_from=tmp_path / "first", train_per_class=60, epsilon=6)
    ledger = read_json(tmp_path / "second/sites/site-1/privacy-ledger.json")
    assert (
        (results["privacy"]["epsilon"], results["privacy"]["delta"])
        == (ledger["epsilon"], ledger["delta"])
        == (14, 2e-5)
    )
    assert load_stored(tmp_path / "second")["memory.private.counts"].mean() == pytest.approx(60, abs=15)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"strategy": "tppr"}, "tppr does not support it"),
        ({"strategy": "moments-personal"}, "does not support it"),
        ({"strategy": "fedvpt", "head": "personal", "rounds": 1}, "personal head"),
        ({"rounds": 2}, "keeps the features frozen"),
        ({"folds": 2}, "spend the budget again"),
    ],
)
def test_what_is_not_accounted_for_is_refused(private, tmp_path, settings, message):
    with pytest.raises(FedprojError, match=message):
        run_app(tmp_path, **private | settings)


def test_a_run_without_epsilon_cannot_be_continued_with_one(private, tmp_path):
    run_app(tmp_path / "first", **private | {"epsilon": 0}, train_per_class=10)
    with pytest.raises(FedprojError, match="cannot cover the run to continue"):
        run_app(tmp_path / "second", continue_from=tmp_path / "first", epsilon=1)
