"""Choosing devices and cores. GPUs are described by mocks of torch's queries."""

import builtins
import functools
import io
import os

import emulated_device
import pytest
import torch
from inprocess import LocalGrid, run_app

from fedproj import cores
from fedproj.errors import FedprojError
from fedproj.federation.site import site
from fedproj.model.backbone import create_backbone
from fedproj.model.hardware import Hardware, choose_hardware, find_gpus
from fedproj.runtime import simulation


@pytest.fixture
def gpus(monkeypatch):
    """Four GPUs, of which the build supports the second and, through PTX, the fourth."""
    capabilities = [(6, 1), (8, 6), (7, 0), (12, 0)]
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: len(capabilities))
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda index: capabilities[index])
    monkeypatch.setattr(torch.cuda, "get_arch_list", lambda: ["sm_75", "sm_80", "sm_90a", "compute_100"])
    return capabilities


def test_only_gpus_that_torch_has_kernels_for_are_used(gpus):
    assert (find_gpus("auto"), find_gpus("cuda:3")) == ([1, 3], [3])
    with pytest.raises(FedprojError, match=r"compute capability 7\.0.*sm_75"):
        find_gpus("cuda:2")
    with pytest.raises(FedprojError, match="sees 4 CUDA devices"):
        find_gpus("cuda:4")
    del gpus[1:]
    assert choose_hardware("auto").device.type == "cpu"


def test_a_simulation_sees_only_the_requested_gpu(gpus, monkeypatch):
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    assert simulation.select_gpus("cuda:1") == ["1"]
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "4,5,6,7")
    assert (simulation.select_gpus("cuda:1"), simulation.select_gpus("cuda")) == (["5"], ["5", "7"])


def test_fp32_on_a_gpu_turns_tf32_off(gpus, monkeypatch):
    monkeypatch.setattr(
        torch, "empty", lambda size, device: type("Tensor", (), {"device": torch.device(device)})
    )
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", True)
    assert choose_hardware("cuda", "fp32") == Hardware(torch.device("cuda:1"), torch.float32)
    assert not torch.backends.cudnn.allow_tf32


def test_a_cgroup_quota_limits_the_cores(monkeypatch):
    quota, exists, open_file = "/sys/fs/cgroup/cpu.max", os.path.exists, open
    monkeypatch.setattr(os, "cpu_count", lambda: 64)
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: set(range(64)), raising=False)
    monkeypatch.setattr(os.path, "exists", lambda path: path == quota or exists(path))
    monkeypatch.setattr(
        builtins,
        "open",
        lambda path, *rest: io.StringIO("300000 100000") if path == quota else open_file(path, *rest),
    )
    assert cores.count_usable_cores.__wrapped__() == 3


@pytest.mark.parametrize(
    ("clients", "core_count", "gpu_count", "expected"),
    [
        (5, 2, 0, (1, None)),
        (2, 16, 0, (8, None)),
        (3, 16, 1, (5, "0.33")),
        (100, 16, 2, (2, "0.25")),
        (2, 4, 8, (2, "1.0")),
    ],
)
def test_clients_share_the_cores_and_gpus_that_exist(monkeypatch, clients, core_count, gpu_count, expected):
    for module in (cores, simulation):
        monkeypatch.setattr(module, "count_usable_cores", lambda: core_count)
    config = dict(each.split("=") for each in simulation.format_federation_config(clients, gpu_count).split())
    assert (int(config["client-resources-num-cpus"]), config.get("client-resources-num-gpus")) == expected


def test_mps_keeps_float64_on_the_cpu():
    assert Hardware(torch.device("mps"), torch.float32).float64_device.type == "cpu"


@pytest.mark.parametrize("strategy", ["moments-personal", "pgp", "tppr"])
def test_sites_on_a_device_without_float64_learn_what_the_cpu_does(small, tmp_path, monkeypatch, strategy):
    def deliver_on_device(request, message, deliver):
        with emulated_device.DispatchMode(), emulated_device.FunctionMode():
            return deliver()

    settings = small | {"strategy": strategy, "optimizer": "sgd", "precision": "fp32", "rounds": 1}
    expected = run_app(tmp_path / "cpu", **settings)
    monkeypatch.setattr(site, "choose_hardware", lambda *_: Hardware(emulated_device.DEVICE, torch.float32))
    monkeypatch.setattr(site, "load_backbone", functools.cache(create_backbone))
    monkeypatch.setattr(Hardware, "float64_device", emulated_device.CPU)
    actual = run_app(tmp_path / "device", LocalGrid(2, deliver_on_device), **settings)
    assert actual["confusion"] == expected["confusion"]
    assert actual["loss"][1] == pytest.approx(expected["loss"][1], rel=0.01)
