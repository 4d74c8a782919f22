"""The commands, with real Flower and Ray processes on loopback."""

import ast
import importlib.metadata
import os
import re
import signal
import subprocess
import sys
import tomllib
import uuid

import psutil
import pytest
from commands import FEDPROJ, ROOT, format_arguments
from conftest import COLOURS, write_images
from inprocess import FAST_SYNTHESIS, assert_identical, load_stored, run_app
from PIL import Image

import fedproj
from docs import generate
from fedproj.cli.main import main
from fedproj.runtime import simulation
from fedproj.runtime.process_guard import run_guarded
from fedproj.settings import Settings
from fedproj.settings.overrides import convert_values, read_settings_file
from fedproj.storage import read_json


def find_marked_processes(mark):
    found = []
    for process in psutil.process_iter(["environ", "status"]):
        if mark in (process.info["environ"] or {}) and process.info["status"] != "zombie":
            found.append(process)
    return found


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["round=3"], "'round' is not a setting; the nearest is 'rounds'"),
        (["strategy=moment"], "the nearest is 'moments'"),
        (["rounds=-1"], "rounds=-1 is not valid: it should be greater than or equal to 0"),
        (["lr=nan"], "lr=nan is not valid"),
        (["projection=III"], "the nearest is 'II'"),
        (["--clients", "many"], "clients=many is not valid"),
        (["rounds"], "expected key=value"),
        (["dataset=./nowhere"], "there is no image directory at /.*nowhere"),
        (["dataset=cifar1000"], "the nearest is 'cifar100'"),
        (["backbone=./weights"], "backbone: there is nothing at /.*weights"),
        (["class-order=sortd"], "class-order: there is nothing at"),
        (["partition=dirichlett"], "the nearest is 'dirichlet'"),
        (["partition=folders"], "partition=folders finds no site"),
        (["continue-from=."], "needs a finished run"),
        (["channels=0,1,2,3"], "give one to three indices"),
        (["intensity-range=9,1"], "two rising numbers"),
        (["group-by=("], "not a regular expression"),
        (["folds=1"], "needs at least 2"),
        (["-c", "none.toml"], "cannot read none.toml"),
    ],
)
def test_an_invalid_setting_gives_one_line_before_anything_starts(
    arguments, message, tmp_path, monkeypatch, capsys
):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delattr(simulation, "run_superlink")
    assert main(["run", *arguments]) == 1
    output = capsys.readouterr()
    assert re.fullmatch(f"Error: .*{message}.*\n", output.out + output.err)
    assert not any(tmp_path.iterdir())


def test_the_command_line_does_not_import_torch():
    code = "import sys, fedproj.cli.main; sys.exit('torch' in sys.modules or 'flwr' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code], check=False).returncode == 0


def test_the_generated_tables_are_up_to_date():
    assert (ROOT / "pyproject.toml").read_text(encoding="utf-8") == generate.render_pyproject()
    assert (ROOT / "docs/settings.md").read_text(encoding="utf-8") == generate.render_reference()


def test_every_imported_library_is_declared():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text(encoding="utf-8"))["project"]
    declared = {re.match(r"[\w-]+", each)[0] for each in project["dependencies"]}
    sources = [file for name in ("fedproj", "strategies", "clients") for file in (ROOT / name).rglob("*.py")]
    nodes = [node for file in sources for node in ast.walk(ast.parse(file.read_bytes()))]
    modules = {node.module for node in nodes if isinstance(node, ast.ImportFrom)}
    modules |= {alias.name for node in nodes if isinstance(node, ast.Import) for alias in node.names}
    libraries = {name.partition(".")[0] for name in modules} - {
        *sys.stdlib_module_names,
        "fedproj",
        "strategies",
        "clients",
    }
    distributions = importlib.metadata.packages_distributions()
    assert {distributions[name][0].lower().replace("_", "-") for name in libraries} == declared


def test_a_simulation_without_ray_names_the_python_to_use(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setitem(sys.modules, "ray", None)
    assert main(["run"]) == 1
    assert "install fedproj under Python 3.14" in capsys.readouterr().err


def test_an_invalid_layout_is_refused_before_torch_or_flower_is_imported(tmp_path):
    write_images(tmp_path / "data/site", ["red"])
    code = "import sys; from fedproj.cli.main import main; main(['run', 'dataset=data'])"
    code += "; print({'torch', 'flwr'} & {*sys.modules})"
    done = subprocess.run(
        [sys.executable, "-c", code], cwd=tmp_path, capture_output=True, text=True, check=True
    )
    assert (done.stdout, "at least two classes" in done.stderr) == ("set()\n", True)


@pytest.mark.slow
def test_bare_flwr_run_gives_the_result_of_fedproj_run(pretrained, tmp_path, tmp_path_factory):
    """Flower starts its own SuperLink here, and syncs the app's dependencies with no index in reach."""
    environment = simulation.create_private_environment(tmp_path_factory.mktemp("h", numbered=False))
    del environment["FLWR_DISABLE_RUNTIME_DEPENDENCY_INSTALLATION"]
    environment |= {
        "UV_OFFLINE": "1",
        "FLWR_LOCAL_SUPERLINK_HTTP_API_PORT": str(simulation.find_free_port()),
    }
    settings = (
        pretrained | FAST_SYNTHESIS | {"out": tmp_path / "flwr", "rounds": 1, "image_size": 64, "seed": 3}
    )
    config = " ".join(
        format_arguments({k: v if isinstance(v, int) else f'"{v}"' for k, v in settings.items()})
    )
    command = ["flwr", "run", str(ROOT), "--stream", "--run-config", config]
    with (tmp_path / "log").open("wb") as log, run_guarded(command, environment, log) as process:
        process.wait(600)
    output = (tmp_path / "log").read_text()
    assert "Task 2/2 done: accuracy" in output
    assert f"Completed. Results: {tmp_path / 'flwr'}" in output
    assert "No additional application dependencies" in output
    (tmp_path / "mine.toml").write_text("rounds = 9\nseed = 3\n")
    expected = fedproj.run(
        tmp_path / "mine.toml",
        **{key: value for key, value in settings.items() if key != "seed"} | {"out": tmp_path / "local"},
    )
    assert expected == read_json(tmp_path / "local/results.json")
    assert read_json(tmp_path / "flwr/results.json")["accuracy_matrix"] == expected["accuracy_matrix"]
    assert_identical(load_stored(tmp_path / "flwr"), load_stored(tmp_path / "local"))


@pytest.mark.slow
def test_the_how_to_page_builds_fedprox_which_survives_ctrl_c(small, tmp_path):
    page = (ROOT / "docs/strategies.md").read_text(encoding="utf-8")
    client, strategy = re.findall(r"```python\n(.*?)```", page, re.DOTALL)[:2]
    assert len((client + strategy).splitlines()) < 40
    app = tmp_path / "my_app"
    assert main(["new", str(app)]) == 0
    (app / "clients/fedprox.py").write_text(client)
    (app / "strategies/fedprox.py").write_text(strategy)
    with (app / "pyproject.toml").open("a") as file:
        file.write(re.search(r"```toml\n(.*?)```", page, re.DOTALL)[1])

    settings = small | {"rounds": 12, "batch_size": 4, "optimizer": "sgd", "lr": 0.5, "head_lr": 5}
    command = [FEDPROJ, "run", "strategy=fedprox", "mu=1", *format_arguments(settings)]
    mark = f"MARK_{uuid.uuid4().hex}"
    options = {"cwd": app, "env": os.environ | {mark: "1"}, "text": True}
    options["preexec_fn"] = lambda: signal.signal(signal.SIGINT, signal.SIG_DFL)  # background jobs ignore it
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, **options) as first:
        assert any("round 1/12" in line for line in first.stdout), first.stderr.read()
        descendants = psutil.Process(first.pid).children(recursive=True)
        first.send_signal(signal.SIGINT)
        assert first.communicate()[1] == "Stopped. The same command resumes the run.\n"
    assert first.returncode == 130
    assert len(descendants) > 5
    assert all(not each.is_running() or each.status() == "zombie" for each in descendants)

    second = subprocess.run(command, capture_output=True, check=False, **options)
    assert (second.returncode, second.stderr) == (0, "")
    assert re.search(r"Resuming .*\n(.*\n)*.*, about \d+ s left", second.stdout)
    assert not find_marked_processes(mark)
    [out] = app.glob("runs/*")
    results, free = (
        read_json(out / "results.json"),
        run_app(tmp_path / "free", **settings, strategy="fedvpt-deep"),
    )
    assert results["settings"]["mu"] == 1
    assert results["final_accuracy"] > 30
    assert results["loss"][0][0] > free["loss"][0][0]  # by the proximal term


def test_run_from_python_raises_for_an_unknown_setting():
    with pytest.raises(fedproj.FedprojError, match="the nearest is 'local-epochs'"):
        fedproj.run(local_epoch=2)


@pytest.mark.slow
def test_missing_weights_give_one_line_and_failed_results(tmp_path):
    environment = os.environ | {"HF_HOME": str(tmp_path / "cache"), "HF_HUB_OFFLINE": "1"}
    environment.pop("HF_HUB_CACHE", None)
    done = subprocess.run(
        [FEDPROJ, "run"], cwd=tmp_path, env=environment, capture_output=True, text=True, check=False
    )
    assert done.returncode == 1
    assert re.fullmatch("Error: the weights timm/vit_tiny.* are not in the cache .*\n", done.stderr)
    assert read_json(tmp_path / "runs/tppr/results.json")["status"] == "failed"


def test_check_lists_classes_and_errors_and_writes_a_contact_sheet(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(data := write_images(tmp_path, ["red"]))
    write_images(data, ["blue"], train=2, test=0)
    assert main(["check", "."]) == 0
    (data / "train/red/cut\x1b.png").write_bytes((data / "train/red/secret-0-00.png").read_bytes()[:90])
    capsys.readouterr()
    assert main(["check", ".", "image-size=20"]) == 1
    output = capsys.readouterr().out
    assert "2 classes, 14 training and 4 test images" in output
    assert re.search(r"12 +4  red", output)
    assert "No test images here: 'blue'" in output
    assert "Fewer than 5 training images here: 'blue'" in output
    assert "train/red/cut\\x1b.png: image file is truncated" in output
    with Image.open("fedproj-contact-sheet.png") as sheet:
        assert sheet.getpixel((14, 32)) == pytest.approx(COLOURS["blue"], abs=40)
        assert sheet.getpixel((14, 74)) == pytest.approx(COLOURS["red"], abs=40)


@pytest.mark.parametrize("file", sorted(ROOT.glob("benchmarks/**/*.toml")), ids=lambda file: file.stem)
def test_the_shipped_settings_files_are_valid(file):
    values = read_settings_file(file, {})
    assert convert_values(values, Settings.get_flower_defaults()) == values != {}
