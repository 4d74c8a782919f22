"""The report, as a real browser shows it, and the curves for TensorBoard."""

import csv
import os
import shutil
import statistics

import pytest
from commands import ROOT
from conftest import SMALL, write_images
from inprocess import KilledError, LocalGrid, kill_server_when, run_app
from playwright.sync_api import sync_playwright
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from fedproj.cli.main import main
from fedproj.storage import read_json, write_json

STORED = ROOT / "tests/stored/format-1"
MARKUP = '<img src=x onerror="document.title=1"><b>$x_{{7*7}}$&amp;'
CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser") or shutil.which("google-chrome")


@pytest.fixture(scope="module")
def open_page():
    if not (CHROMIUM or os.environ.get("CI")):
        pytest.skip("there is no Chromium on PATH")
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=CHROMIUM)

        def open_page(file):
            """Open a page, which must ask for nothing else, log nothing, and draw every picture."""
            page, events = browser.new_page(), []
            page.on("request", lambda request: request.url.startswith("data:") or events.append(request.url))
            page.on("console", lambda message: events.append(message.text))
            page.goto(file.as_uri())
            assert events == [file.as_uri()]
            assert page.evaluate("[...document.images].every(image => image.naturalWidth > 0)")
            return page

        yield open_page


def read_cells(page, table):
    rows = page.locator(f"{table} tbody tr").all()
    return [[text.strip() for text in row.locator("th, td").all_text_contents()] for row in rows]


def read_csv_rows(file):
    with file.open(encoding="utf-8", newline="") as lines:
        return list(csv.DictReader(lines))


def write_edited_run(directory, name, settings, **figures):
    results = read_json(STORED / "pfedpg/results.json")
    results["settings"] |= settings
    write_json(directory / name / "results.json", results | figures)
    return str(directory / name)


def test_a_run_ends_with_a_page_of_its_figures(open_page, small, tmp_path):
    results = run_app(tmp_path, **small | {"partition": "dirichlet"}, with_report=True)
    page = open_page(tmp_path / "report.html")
    assert read_cells(page, "#summary")[0][:3] == ["tppr", "1", f"{results['final_accuracy']:.1f}"]
    matrix = [[f"{each:.1f}" for each in row] for row in results["accuracy_matrix"]]
    assert [row[1:] for row in read_cells(page, ".matrix")] == matrix
    sites = results["sites"].items()
    assert [row[:2] for row in read_cells(page, ".sites")] == [[k, f"{v['accuracy']:.1f}"] for k, v in sites]
    split = [[int(text or 0) for text in row[1:]] for row in read_cells(page, ".split")]
    assert [sum(row) for row in split] == [site["train_images"] for _, site in sites]
    assert [sum(column) for column in zip(*split, strict=True)] == [12] * 6
    assert page.locator(".charts img").count() == 3
    assert page.locator(".thumbs img").count() == 6
    with page.expect_download() as download:
        page.get_by_text("This table as CSV").click()
    assert download.value.path().read_bytes() == (tmp_path / "report.csv").read_bytes()


def test_seeds_are_merged_and_other_settings_get_separate_rows(open_page, tmp_path, monkeypatch):
    scores, order = [60, 70, 86], [["a", "b"], ["b", "a"], ["a", "b"]]
    runs = [
        write_edited_run(
            tmp_path, str(i), {"seed": i}, final_accuracy=s, tasks=[t], confusion=[[0, 0, 3], [0, 1, 1 + i]]
        )
        for i, (s, t) in enumerate(zip(scores, order, strict=True))
    ]
    runs += [
        write_edited_run(tmp_path, "fast", {"lr": 9}),
        write_edited_run(tmp_path, "dead", {"lr": 8}, status="failed"),
    ]
    monkeypatch.chdir(tmp_path)
    assert main(["report", *runs, runs[0]]) == 0
    page = open_page(tmp_path / "report.html")
    summary = read_cells(page, "#summary")
    assert [row[0] for row in summary] == ["pfedpg lr=0.03", "pfedpg lr=9", "pfedpg lr=8 (failed)"]
    assert summary[0][1:3] == ["3", "72.0 ± 13.1"]
    assert read_cells(page, ".confusions")[:2] == [["a", "b", "4", "40%"], ["b", "a", "2", "40%"]]
    merged, alone, _ = read_csv_rows(tmp_path / "report.csv")
    assert (merged["seeds"], merged["final_accuracy"], alone["final_accuracy_sd"]) == ("0 1 2", "72.0", "")
    assert float(merged["final_accuracy_sd"]) == pytest.approx(statistics.stdev(scores), abs=1e-4)


def test_names_like_html_or_formulas_stay_text(open_page, tmp_path):
    for site in (MARKUP, "=1+1"):
        data = write_images(tmp_path / "data" / site, ["red", "blue"])
        for split in ("train", "test"):
            (data / split / "red").rename(data / split / MARKUP)
        shutil.copy(data / "test/blue/secret-0-00.png", data / "test" / MARKUP / "mistaken.png")
    settings = SMALL | {"tasks": 1, "rounds": 0, "partition": "folders", "dataset": tmp_path / "data"}
    run_app(tmp_path / "run", **settings, strategy="moments")
    other = write_edited_run(tmp_path, "other", {"strategy": f"=1+{MARKUP}"}, status="failed", error=MARKUP)
    assert main(["report", str(tmp_path / "run"), other, "-o", str(tmp_path / "both.html")]) == 0
    page = open_page(tmp_path / "both.html")
    assert (page.title(), page.locator("b, img[src=x]").count()) == ("fedproj report", 0)
    assert read_cells(page, ".confusions")[0][:2] == [MARKUP, "blue"]
    assert [row[0] for row in read_cells(page, ".split")] == [MARKUP, "=1+1"]
    assert page.locator(".split thead span").all_text_contents() == [MARKUP, "blue"]
    assert read_csv_rows(tmp_path / "both.csv")[1]["setting"].startswith(f"'=1+{MARKUP}")


def test_stored_runs_are_reported_whether_or_not_they_finished(open_page, tmp_path):
    assert main(["report", *map(str, sorted(STORED.iterdir())), "-o", str(tmp_path / "all.html")]) == 0
    labels = [row[0].split()[0] for row in read_cells(open_page(tmp_path / "all.html"), "#summary")]
    assert labels == ["moments-personal", "pfedpg", "tppr"]


def test_a_run_without_scores_or_site_directories_has_a_page(tmp_path):
    empty = {key: [] for key in ("accuracy", "accuracy_matrix", "confusion", "loss")}
    assert (
        main(
            ["report", write_edited_run(tmp_path, "new", {}, status="running", final_accuracy=None, **empty)]
        )
        == 0
    )
    assert read_csv_rows(tmp_path / "new/report.csv")[0]["final_accuracy"] == ""
    assert "by class and site" not in (tmp_path / "new/report.html").read_text(encoding="utf-8")


def test_only_a_report_is_ever_overwritten(tmp_path, capsys):
    command = ["report", write_edited_run(tmp_path, "run", {}), "-o", str(tmp_path / "mine.html")]
    assert (main(command), main(command)) == (0, 0)
    (tmp_path / "mine.csv").write_text("my own figures")
    assert main(command) == 1
    assert (tmp_path / "mine.csv").read_text() == "my own figures"
    assert "mine.csv exists and is not a report" in capsys.readouterr().err


def test_an_invalid_run_directory_is_named(tmp_path, capsys):
    assert (
        main(["report", str(tmp_path)])
        == main(["report", write_edited_run(tmp_path, "later", {}, format=2)])
        == 1
    )
    first, second = capsys.readouterr().err.splitlines()
    assert "has no results.json" in first
    assert "later/results.json is not results that this version can read: format" in second


def test_tensorboard_gets_each_point_once_even_after_a_resume(small, tmp_path):
    settings = small | {"strategy": "fedvpt-deep"}
    with pytest.raises(KilledError):
        run_app(
            tmp_path, LocalGrid(2, kill_server_when(lambda r: (r.task.index, r.round) == (1, 2))), **settings
        )
    results = run_app(tmp_path, **settings)
    events = EventAccumulator(str(tmp_path / "tensorboard")).Reload()
    assert [each.step for each in events.Scalars("loss")] == [1, 2, 3, 4]
    assert [each.value for each in events.Scalars("loss")][2:] == pytest.approx(results["loss"][1])
    assert [each.value for each in events.Scalars("accuracy/all")] == pytest.approx(results["accuracy"])
