"""The noise on second moments."""

import shutil

import pytest
import torch
from commands import ROOT
from conftest import write_images
from inprocess import EXACT_SUMS, assert_identical, load_stored, run_app
from scipy import stats

from benchmarks import attacks
from fedproj.data.options import SourceOptions
from fedproj.data.sources.digits import DigitsSource
from fedproj.methods.moments import pack_triangle
from fedproj.privacy.noise import NoiseShare, draw_gaussian


def draw_share(site, site_count, request=b"request"):
    return NoiseShare(bytes([site]), bytes([site]) + request, site_count).add_noise(
        "gram", torch.zeros(20_000), 3.0
    )


def test_the_noise_is_standard_normal_and_needs_its_key():
    assert stats.kstest(draw_gaussian((50_000,), bytes(32)), "norm").pvalue > 0.01
    assert not draw_gaussian((4,)).equal(draw_gaussian((4,)))


@pytest.mark.parametrize("site_count", [2, 3, 10])
def test_the_full_deviation_remains_after_one_site_subtracts_its_share(site_count):
    assert sum(draw_share(site, site_count) for site in range(1, site_count)).std() == pytest.approx(
        3, rel=0.02
    )


def test_repeated_sums_neither_average_the_noise_away_nor_cancel_it():
    repeats = torch.stack([draw_share(0, 2, bytes([index])) for index in range(50)])
    assert repeats.mean(dim=0).std() > 3 * 0.7
    assert (repeats[0] - repeats[1]).std() == pytest.approx(3, rel=0.02)
    assert draw_share(0, 2, bytes([0])).equal(repeats[0])


def test_real_sites_add_secret_and_repeatable_noise_even_if_one_holds_the_whole_task(small, tmp_path):
    write_images(tmp_path / "a", train=80)
    write_images(tmp_path / "b", ["red"], train=0)
    settings, grams = small | {"strategy": "moments", "rounds": 0, "tasks": 1}, {}
    for name, state, noise in (
        ("exact", "x", EXACT_SUMS),
        ("first", "x", {}),
        ("again", "x", {}),
        ("other", "y", {}),
    ):
        nodes = [
            {"data-dir": str(tmp_path / site), "state-dir": str(tmp_path / state / site)} for site in "ab"
        ]
        privacy = run_app(tmp_path / name, nodes, **settings | noise)["privacy"]
        grams[name] = pack_triangle((memory := load_stored(tmp_path / name))["memory.moments.gram"])
    expected = 0.1 * float(memory["memory.spread"]) * 2**0.5  # both sites add the full deviation
    assert (grams["first"] - grams["exact"]).std() == pytest.approx(expected, rel=0.05)
    assert memory["memory.moments.noise_variance"].item() == pytest.approx(expected**2)
    assert grams["first"].equal(grams["again"]) and not grams["first"].equal(grams["other"])
    assert (privacy["statistics_noise"], privacy["noise_source"]) == (0.1, "secret")


def test_exact_statistics_of_a_stored_run_get_the_same_noise_whenever_it_is_continued(tmp_path):
    parent = shutil.copytree(ROOT / "tests/stored/format-1/moments-personal", tmp_path / "parent")
    for name, noise in (("first", {}), ("again", {}), ("exact", EXACT_SUMS)):
        run_app(tmp_path / name, continue_from=parent, train_per_class=12, **noise)
    first, exact = load_stored(tmp_path / "first"), load_stored(tmp_path / "exact")
    assert_identical(first, load_stored(tmp_path / "again"))
    noise, spread = (
        (first["memory.moments.gram"] - exact["memory.moments.gram"]).std(),
        first["memory.spread"],
    )
    old_count = load_stored(parent)["memory.moments.counts"].mean()
    expected = 0.1 * spread * ((40 / old_count) ** 2 + 2 * (80 / (12 - old_count)) ** 2).sqrt()
    assert float(noise) == pytest.approx(float(expected), rel=0.1)


def test_the_membership_attack_succeeds_only_without_noise(tmp_path):
    source = DigitsSource()
    for index, (key, label, *_) in enumerate(source.list_entries(SourceOptions()).entries[:400]):
        (directory := tmp_path / "data" / ("train", "test")[index // 10 % 2] / label).mkdir(
            parents=True, exist_ok=True
        )
        source.open_image(key).save(directory / f"{index}.png")
    settings = {
        "strategy": "moments",
        "rounds": 0,
        "tasks": 1,
        "clients": 2,
        "image-size": 32,
        "dataset": str(tmp_path / "data"),
    }
    exact, noisy = (
        attacks.attack_checkpoint(
            attacks.RecordedRun(settings | {"statistics-noise": level, "out": str(tmp_path / str(level))})
        )
        for level in (0, "auto")
    )
    assert exact > 0.99 > 0.8 > noisy


def test_a_site_cannot_subtract_its_sum_to_get_another_sites_only_image(small, tmp_path):
    write_images(tmp_path / "data/a", ["blue", "red"])
    write_images(write_images(tmp_path / "data/b", ["blue"], seed=1), ["red"], train=1, seed=1)
    settings = small | {
        "dataset": tmp_path / "data",
        "partition": "folders",
        "strategy": "moments",
        "rounds": 0,
        "tasks": 1,
    }
    for name, noise in (("noisy", {}), ("exact", EXACT_SUMS)):
        run_app(tmp_path / name, **settings | noise)
    noisy, exact = load_stored(tmp_path / "noisy"), load_stored(tmp_path / "exact")
    errors = (noisy["memory.moments.sums"] - exact["memory.moments.sums"]).norm(dim=1) / noisy[
        "memory.spread"
    ].sqrt()
    assert errors.tolist() == [0, pytest.approx(2, rel=0.25)]
