"""Properties of splits, folds and partitions, on manifests without files."""

from collections import Counter

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from properties import seeded, seeds

from fedproj.data.inspection import ImageInfo
from fedproj.data.manifest import ManifestRow
from fedproj.data.options import SplitOptions
from fedproj.data.partitions import draw_partitions
from fedproj.data.splits import split_rows
from fedproj.errors import FedprojError


def create_row(key, label, split="", group=None, copy_id=None):
    groups = () if group is None else (f"patient={group}",)
    return ManifestRow(
        key, str(label), split, "", "", groups, ImageInfo(f"pixels of {key}", 8, b""), "", copy_id or key
    )


def create_rows(split, class_count, count):
    return [
        create_row(f"{split}/{label}/{index}", label, split)
        for label in range(class_count)
        for index in range(count)
    ]


def create_grouped_rows(seed, count=120):
    """Patients may have several classes, and some images are copies of another patient's."""
    generator = np.random.default_rng(seed)
    patients = generator.integers(40, size=count)
    return [
        create_row(
            str(index),
            (patient + (generator.random() < 0.1)) % 3,
            group=patient,
            copy_id=f"c{index - (generator.random() < 0.05)}",
        )
        for index, patient in enumerate(patients)
    ]


def get_identities(rows):
    return {each for row in rows for each in (*row.groups, row.copy_id)}


def get_keys(rows):
    return {row.key for row in rows}


@seeded
@given(
    seeds,
    st.sampled_from([{}, {"validation": True}, {"folds": 3, "fold_index": 1}]),
    st.sampled_from(["iid", "dirichlet", "disjoint"]),
)
def test_no_group_or_copy_is_on_both_sides_or_at_two_sites(seed, options, kind):
    split = split_rows(create_grouped_rows(seed), SplitOptions(seed, **options), {})
    assert {row.label for row in split.train} == {"0", "1", "2"}
    assert split.test and not split.unscored and not split.shared
    assert get_identities(split.train).isdisjoint(get_identities(split.test))
    sites = [get_identities(each.train + each.test) for each in draw_partitions(split, kind, 4, 0.5, seed)]
    assert sum(map(len, sites)) == len(get_identities(split.train + split.test))


@seeded
@given(seeds)
def test_added_images_do_not_move_the_others(seed):
    before, after = (split_rows(create_rows("", 3, count), SplitOptions(seed), {}) for count in (12, 90))
    assert get_keys(before.train) <= get_keys(after.train)
    assert get_keys(before.test) <= get_keys(after.test)
    assert len(after.test) == pytest.approx(0.2 * 270, abs=25)


@seeded
@given(seeds)
def test_recorded_roles_hold_under_any_growth_seed_or_share(seed):
    rows = create_grouped_rows(seed)
    before = split_rows(rows[:30], SplitOptions(seed), {})
    roles = {
        each: role
        for role, side in (("test", before.test), ("train", before.train))
        for row in side
        for each in (row.info.digest, *row.group_ids)
    }
    after = split_rows(rows, SplitOptions(seed + 1, test_share=0.5), roles)
    assert get_keys(before.train) <= get_keys(after.train)
    assert get_keys(before.test) <= get_keys(after.test + after.unscored)
    assert get_identities(after.train).isdisjoint(get_identities(after.test))


@seeded
@given(seeds)
def test_each_class_of_two_groups_gets_both_sides(seed):
    rows = [create_row(str(index), index % 3, group=index % 6) for index in range(18)] + [
        create_row("lone", "rare")
    ]
    split = split_rows(rows, SplitOptions(seed), {})
    assert Counter(row.label for row in split.train) == {"0": 3, "1": 3, "2": 3, "rare": 1}


@seeded
@given(seeds)
def test_folds_test_every_image_once_in_balanced_shares(seed):
    rows = create_rows("", 3, 20)
    folds = [split_rows(rows, SplitOptions(seed, folds=5, fold_index=index), {}) for index in range(5)]
    assert sorted(row.key for fold in folds for row in fold.test) == sorted(get_keys(rows))
    assert all(
        Counter(row.label for row in fold.test) == dict.fromkeys("012", 4) and len(fold.train) == 48
        for fold in folds
    )
    with pytest.raises(FedprojError, match="only 3 groups"):
        split_rows(rows[:3], SplitOptions(folds=5), {})


def test_a_given_split_keeps_and_marks_shared_groups():
    rows = [create_row("a", 0, "train", 1), create_row("b", 0, "test", 1), create_row("c", 0, "test", 2)]
    split = split_rows(rows, SplitOptions(), {})
    assert (get_keys(split.test), split.shared) == ({"b", "c"}, {"b"})


@seeded
@given(
    seeds,
    st.sampled_from(["iid", "dirichlet", "disjoint"]),
    st.integers(1, 50),
    st.sampled_from([0.001, 0.01, 0.5]),
)
def test_each_image_is_at_one_site_and_test_images_follow_training_images(seed, kind, site_count, beta):
    rows = create_rows("train", 5, 40) + create_rows("test", 5, 20)
    partitions = draw_partitions(split_rows(rows, SplitOptions(), {}), kind, site_count, beta, seed)
    assert sorted(row.key for each in partitions for row in each.train + each.test) == sorted(get_keys(rows))
    for partition in partitions:
        train, test = (Counter(row.label for row in side) for side in (partition.train, partition.test))
        assert all(abs(train[label] / 2 - test[label]) <= 1.5 for label in "01234")


def test_partitions_have_their_kind_of_skew():
    split = split_rows(create_rows("train", 10, 100), SplitOptions(), {})

    def count_images(kind, beta=0):
        partitions = draw_partitions(split, kind, 5, beta, 0)
        return np.array(
            [np.bincount([int(row.label) for row in each.train], minlength=10) for each in partitions]
        )

    assert (count_images("iid") == 20).all()
    assert (np.sort(count_images("disjoint"))[:, -3:] == [0, 100, 100]).all()
    assert count_images("dirichlet", 0.01).max(axis=0).mean() > 90 > 30 > count_images("dirichlet", 100).max()
