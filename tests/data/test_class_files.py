"""Class lists, label texts and the division of classes into tasks."""

import numpy as np
import pytest

from fedproj.data.class_files import read_class_list
from fedproj.data.names import get_label_texts
from fedproj.data.schedule import order_classes, split_into_tasks
from fedproj.errors import FedprojError


@pytest.mark.parametrize(
    "text",
    ["b c\na\n", "\ufeffb c\r\n\r\na\r\n", '"b c",\n a ,\n,\n', "b c;\r\na;\r\n", "b c\t\na\t"],
)
def test_class_lists_as_people_save_them(tmp_path, text):
    (path := tmp_path / "order.txt").write_bytes(text.encode())
    assert read_class_list(path) == ["b c", "a"]


def test_list_files_that_cannot_be_used_give_the_cause(tmp_path):
    path = tmp_path / "list.txt"
    for content, message in (
        ("a\nb".encode("utf-16"), "not UTF-8"),
        (b"a\nA", "line 2: class 'A' is listed twice"),
        (b"a", "does not list 'b'"),
    ):
        path.write_bytes(content)
        with pytest.raises(FedprojError, match=message):
            order_classes(["a", "b"], str(path), 0)
    path.write_text("a")
    with pytest.raises(FedprojError, match="line 1: expected name,text"):
        get_label_texts(["a"], path)


@pytest.mark.parametrize(
    "rows",
    [
        'name,text\r\nN01443537,"goldfish, a carp"',
        "n01443537;goldfish, a\xa0carp",
        "n01443537\tgoldfish, a carp\t",
        'Texts\nn01443537,"goldfish, a carp",checked',
    ],
)
def test_label_texts(tmp_path, rows):
    (path := tmp_path / "texts.csv").write_bytes(f"\ufeff{rows}\r\n\r\n".encode())
    assert get_label_texts(["aquarium_fish", "n01443537", "0"], path) == [
        "aquarium fish",
        "goldfish, a carp",
        "0",
    ]


def test_the_shuffled_order_is_landers_and_tasks_count_every_class():
    names = list("gfedcba")
    order = order_classes(names, "shuffled", 7)
    assert order == ["abcdefg"[i] for i in np.random.RandomState(7).permutation(7)]
    assert split_into_tasks(order, 3) == [order[:3], order[3:5], order[5:]]
    with pytest.raises(FedprojError, match="only 7 classes"):
        split_into_tasks(order, 8)


@pytest.mark.parametrize("text", ["c\na,b", 'c\n"a,b"', "c;\na,b;"])
def test_a_class_name_may_hold_a_comma(tmp_path, text):
    (path := tmp_path / "order.txt").write_text(text)
    assert order_classes(["a,b", "c"], str(path), 0) == ["c", "a,b"]


def test_sorted_classes_follow_their_numbers():
    assert order_classes(["10", "2", "1", "g10", "g9"], "sorted", 0) == ["1", "2", "10", "g9", "g10"]


def test_a_mistyped_name_in_label_texts_is_an_error(tmp_path):
    (path := tmp_path / "texts.csv").write_text("cat,a cat\nlymphocite,a white cell\nlater,another class")
    with pytest.raises(
        FedprojError, match=r"line 2: 'lymphocite' is not a class, and the class 'lymphocyte'"
    ):
        get_label_texts(["cat", "lymphocyte"], path)
