"""Label tables as people and their tools write them."""

import csv
import io
import json

import openpyxl
import pytest
from hypothesis import given
from hypothesis import strategies as st
from image_files import draw_picture, get_labels, load_dataset, run_check, write_directories, write_pictures
from properties import seeded

from fedproj.data.tables import read_sheets
from fedproj.errors import FedprojError

EXPECTED = {f"images/{index:03}.png": ("cat", "dog")[index % 2] for index in range(1, 9)}


@pytest.fixture
def root(tmp_path):
    return write_pictures(tmp_path, EXPECTED)


def format_rows(header, row):
    lines = [
        row.format(n=index, label=label, patient=(index - 1) // 4, odd=index % 2, even=1 - index % 2)
        for index, label in enumerate(EXPECTED.values(), 1)
    ]
    return "\n".join([header, *lines]) + "\n"


@pytest.mark.parametrize(
    ("header", "row"),
    [
        ("file,label", "images/{n:03}.png,{label}"),
        ("image_id,diagnosis", "{n:03},{label}"),
        ("Image ID;Class Label", "{n};{label}"),
        ("ID\tDX", "{n}.0\t{label}"),
        ("\ufefflabel,path", "{label},C:\\scans\\IMAGES\\{n:03}.PNG"),
        ("name|category", " {n:03}.jpg | {label} "),
        ("Blood study\nExported,today\n\nfile,label", "{n:03}.png,{label}\n,\n"),
        ("", "{n:03}.png,{label}"),
        ("Bild,Befund", "{n},{label}"),
        (",file,label", "{patient},{n:03}.png,{label}"),
        ("file,label_id,label", "{n},{odd},{label}"),
        ("image,dog,cat", "{n},{odd}.0,{even}.0"),
        ("file,age,label", "/old/machine/{n:03}.png,{n},{label}"),
    ],
)
@pytest.mark.parametrize("newline", ["\n", "\r\n"])
def test_text_tables_give_the_clean_labels(root, header, row, newline):
    (root / "labels.csv").write_text(format_rows(header, row), encoding="utf-8", newline=newline)
    assert get_labels(root) == EXPECTED


def test_a_spreadsheet_and_json_lines_give_the_clean_labels(root, tmp_path_factory):
    workbook = openpyxl.Workbook()
    workbook.active.append(["About this study"])
    sheet = workbook.create_sheet("cells")
    for row in [
        ["Title"],
        [],
        [None, "id", "label"],
        *([None, n, label] for n, label in enumerate(EXPECTED.values(), 1)),
    ]:
        sheet.append(row)
    workbook.save(outside := tmp_path_factory.mktemp("tables") / "labels.xlsx")
    assert get_labels(root, labels=str(outside)) == EXPECTED
    lines = (json.dumps({"file_name": key[7:], "label": label}) for key, label in EXPECTED.items())
    (root / "images/metadata.jsonl").write_text("\n\n".join(lines))
    assert get_labels(root) == EXPECTED


@seeded
@given(
    st.lists(
        st.tuples(*[st.text("ab1 ,;\t\"'é\n", max_size=6).map(lambda text: f"x{text}x")] * 2), min_size=3
    ),
    st.sampled_from(",;\t|"),
)
def test_quoted_cells_survive_any_separator(tmp_path_factory, rows, separator):
    csv.writer(text := io.StringIO(), delimiter=separator, quoting=csv.QUOTE_ALL).writerows(
        [("file", "label"), *rows]
    )
    (path := tmp_path_factory.mktemp("table") / "a.csv").write_text(
        text.getvalue(), encoding="utf-8", newline=""
    )
    assert [tuple(row.cells) for row in read_sheets(path)[""][1:]] == rows


def test_rows_without_a_file_and_files_without_a_row_are_counted(root):
    write_pictures(root, ["images/009.png", "images/010.png"])
    (root / "labels.csv").write_text(format_rows("id,label", "{n},{label}") + "77,cat\n78,dog\n10,\n")
    findings = run_check(root)
    assert (findings["rows_without_file"], findings["skipped"]) == (
        2,
        {"no row in the label table": 1, "no label": 1},
    )


def test_split_group_and_site_columns(root):
    text = format_rows("id,label,Patient ID,Set,hospital", "{n},{label},P{patient},{patient}!,h{odd}")
    (root / "labels.csv").write_text(text.replace("0!", "Training").replace("1!", "TEST"))
    dataset = load_dataset(root, partition="hospital")
    assert dataset.site_names == ["h0", "h1"]
    assert {(row.split, row.groups) for row in dataset.manifest.rows} == {
        ("train", ("patientid=p0",)),
        ("test", ("patientid=p1",)),
    }


def test_a_table_adds_groups_to_class_directories(tmp_path):
    write_directories(tmp_path, ["cat", "dog"])
    (tmp_path / "meta.csv").write_text(
        "file,subject\n" + "".join(f"{c}/{n}.png,{n}\n" for c in ("cat", "dog") for n in range(2))
    )
    findings = run_check(tmp_path)
    assert (findings["groups"], list(findings["classes"]), findings["skipped"]) == (2, ["cat", "dog"], {})


def test_one_table_for_each_split_or_for_one_split_only(tmp_path):
    write_directories(tmp_path / "a", ["train_images", "test_images"], 2)
    (tmp_path / "a/train.csv").write_text("id,label\n0,cat\n1,dog")
    (tmp_path / "a/test.csv").write_text("id,label\n0,dog\n1,cat")
    write_directories(tmp_path / "b", ["train/cat", "train/dog", "val"], 1)
    (tmp_path / "b/val_labels.csv").write_text("id,label\n0,dog")
    rows = [{row[:3] for row in load_dataset(tmp_path / name).manifest.rows} for name in "ab"]
    assert rows[0] == {
        ("train_images/0.png", "cat", "train"),
        ("train_images/1.png", "dog", "train"),
        ("test_images/0.png", "dog", "test"),
        ("test_images/1.png", "cat", "test"),
    }
    assert rows[1] == {
        ("train/cat/0.png", "cat", "train"),
        ("train/dog/0.png", "dog", "train"),
        ("val/0.png", "dog", "test"),
    }


@pytest.mark.parametrize("partition", ["iid", "folders"])
def test_laboratories_with_masks_and_one_table_each_are_not_classes(tmp_path, partition):
    expected = {}
    for laboratory, labels in ((1, "112233"), (2, "3321")):
        expected |= {f"Dataset {laboratory}/{n:03}.bmp": label for n, label in enumerate(labels, 1)}
        rows = "".join(f"{n},{label}\n" for n, label in enumerate(labels, 1))
        (tmp_path / f"Class Labels of Dataset {laboratory}.csv").write_text(f"image ID,class label\n{rows}")
    for key in write_pictures(tmp_path, expected) and expected:
        draw_picture(key).convert("L").point(lambda level: level // 100 * 127).save(
            (tmp_path / key).with_suffix(".png")
        )
    assert get_labels(tmp_path, partition=partition) == expected


@pytest.mark.parametrize(
    ("text", "message", "setting"),
    [
        (
            format_rows("id,label,diagnosis", "{n},{label},{patient}"),
            "label-column to one of 'label', 'diagnosis'",
            {"label_column": "LABEL"},
        ),
        (
            format_rows("id,animal,side", "{n},{label},{patient}"),
            "label-column to one of 'animal', 'side'",
            {"label_column": "animal"},
        ),
        (
            format_rows("before,after,label", "{n}.png,{n}!.png,{label}")
            .replace("8!", "1")
            .replace("1!", "8")
            .replace("!", ""),
            "file-column to one of 'before', 'after'",
            {"file_column": "before"},
        ),
        (
            format_rows("id,label,split", "{n},{label},{patient}"),
            "has '0', '1' where train, test or val",
            {"split_column": "none"},
        ),
    ],
)
def test_two_readings_are_listed_with_the_setting_that_chooses(root, text, message, setting):
    (root / "labels.csv").write_text(text)
    with pytest.raises(FedprojError, match=message):
        get_labels(root)
    assert get_labels(root, **setting) == EXPECTED


def test_a_table_that_contradicts_class_directories_is_an_error(tmp_path):
    write_directories(tmp_path, ["cat", "dog"], 2)
    (tmp_path / "out.csv").write_text(
        "path,label\ncat/0.png,cat\ncat/1.png,dog\ndog/0.png,dog\ndog/1.png,dog"
    )
    with pytest.raises(FedprojError, match=r"the directories or column 'label' of out\.csv"):
        get_labels(tmp_path)
    assert [get_labels(tmp_path, label_column=each)["cat/1.png"] for each in ("none", "label")] == [
        "cat",
        "dog",
    ]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"id,label\n1,cat\n2,dog\n001,dog", "line 4: an image is given the label 'dog', and 'cat'"),
        (b"id,label\nx1,cat\nx2,dog\nx3,dog", "no id in its column 'id' names an image"),
        ("id,label\n1,cat".encode("utf-16"), "not UTF-8"),
    ],
)
def test_unusable_tables_give_the_cause(root, content, message):
    (root / "labels.csv").write_bytes(content)
    with pytest.raises(FedprojError, match=message):
        get_labels(root)


def test_an_id_that_fits_two_images_is_an_error_whose_summary_names_neither(root):
    write_pictures(root, ["more/001.png"])
    (root / "labels.csv").write_text(format_rows("id,label", "{n},{label}"))
    with pytest.raises(FedprojError, match=r"fits 2 images.*'images/001.png', 'more/001.png'") as caught:
        get_labels(root)
    assert "001" not in caught.value.summary
    assert get_labels(root, exclude="more") == EXPECTED


def test_a_mistyped_column_names_the_nearest(root):
    (root / "labels.csv").write_text(format_rows("id,label,patient", "{n},{label},{patient}"))
    for setting, nearest in (
        ({"group_column": "patent"}, "patient"),
        ({"partition": "dirichlett"}, "dirichlet"),
    ):
        with pytest.raises(FedprojError, match=f"the nearest is '{nearest}'"):
            get_labels(root, **setting)


@pytest.mark.parametrize("text", ["id,class\n0,cat\n1,dog", "ClassId,Name\n0,a cat\n1,a dog"])
def test_a_table_of_class_names_is_not_a_label_table(tmp_path, text):
    (write_directories(tmp_path, ["cat", "dog"]) / "classes.csv").write_text(text)
    assert get_labels(tmp_path) == {f"{name}/{n}.png": name for name in ("cat", "dog") for n in range(3)}


@pytest.mark.parametrize(
    "rows",
    [
        {"cat/0.png": "blurry", "cat/1.png": "blurry"},
        {f"{name}/{n}.png": other for name, other in (("cat", "dog"), ("dog", "cat")) for n in range(3)},
    ],
)
def test_a_table_that_covers_few_images_or_swaps_classes_does_not_silently_win_or_lose(tmp_path, rows):
    text = "file,label\n" + "".join(f"{key},{label}\n" for key, label in rows.items())
    (write_directories(tmp_path, ["cat", "dog"]) / "flags.csv").write_text(text)
    with pytest.raises(FedprojError, match="the classes may be the directories or column 'label'"):
        get_labels(tmp_path)
    assert get_labels(tmp_path, labels="*.csv") == rows


def test_patient_directories_are_groups_under_a_table_too(tmp_path):
    write_directories(tmp_path, [f"images/patient{n}" for n in range(4)], 2)
    rows = "".join(f"patient{n}/{index}.png,{'ab'[index]}\n" for n in range(4) for index in range(2))
    (tmp_path / "labels.csv").write_text(f"file,label\n{rows}")
    findings = run_check(tmp_path)
    assert (findings["groups"], list(findings["classes"])) == (4, ["a", "b"])
