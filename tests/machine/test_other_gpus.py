"""GPUs that are shared, partitioned or not NVIDIA's, with stand-ins for what PyTorch says about them."""

import os
from contextlib import nullcontext
from dataclasses import replace
from types import SimpleNamespace

import made_up
import pytest
import torch
from support import resolved, texts

from ignite_bench import DeviceError, RunConfig, compare
from ignite_bench.handlers import memory, ranks
from ignite_bench.machine.environment import describe_environment
from ignite_bench.machine.process import describe_device
from ignite_bench.machine.resources import RankShare
from ignite_bench.machine.torch_state import torch_state
from ignite_bench.runner.notices import device_notices
from ignite_bench.runner.resolution import fill_in

CUDA = torch.device("cuda", 0)


def device_warnings(asked, devices):
    return texts(device_notices(asked, devices))


@pytest.fixture
def card(monkeypatch):
    card = SimpleNamespace(name="NVIDIA H100 80GB HBM3", uuid="ab-12", total_memory=2**36, major=9, minor=0)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda *_: card)
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda _: card.name)
    monkeypatch.setattr(torch.cuda, "current_device", lambda: 0)
    monkeypatch.setattr(torch.cuda, "device", lambda _: nullcontext())
    monkeypatch.setattr(torch.cuda, "is_bf16_supported", lambda including_emulation: True)
    monkeypatch.setattr(torch.version, "cuda", "12.8")
    monkeypatch.setattr(torch.backends.cudnn, "version", lambda: 9)
    return card


@pytest.fixture
def mi250(card, monkeypatch):
    vars(card).update(name="AMD Instinct MI250X", gcnArchName="gfx90a:sramecc+:xnack-")
    monkeypatch.setattr(torch.version, "hip", "6.4.1")
    monkeypatch.setattr(torch.random, "fork_rng", lambda _: nullcontext())
    return card


def test_uuids_are_recorded_as_nvml_spells_them(card):
    assert describe_device(CUDA)["uuid"] == "GPU-ab-12"
    card.name += " MIG 1g.10gb"
    assert describe_device(CUDA)["uuid"] == "MIG-ab-12"


def test_ranks_that_share_a_gpu_are_named():
    gpus = [{"device": "cuda:0", "uuid": uuid} for uuid in ("GPU-a", "GPU-b", "GPU-a")]
    assert [text[:32] for text in device_warnings(None, gpus)] == ["Ranks 0, 2 share one GPU (GPU-a)"]
    assert device_warnings("cpu", [{"device": "cpu"}] * 2) == device_warnings(None, gpus[:2]) == []


def test_rocm_gets_no_tf32_label_on_a_card_without_it(mi250):
    with pytest.raises(DeviceError, match="not AMD Instinct MI250X"):
        fill_in(RunConfig(precision="tf32"), {}, RankShare(CUDA, 1))
    environment = {"devices": [describe_device(CUDA)]}
    sides = [made_up.result(100, environment=environment, precision=name) for name in ("fp32", "amp-fp16")]
    assert "TF32" not in str(compare(*sides))
    mi250.gcnArchName = "gfx942"
    assert fill_in(RunConfig(precision="tf32"), {}, RankShare(CUDA, 1)).precision == "tf32"


@pytest.mark.parametrize("channels_last", [True, False])
def test_rocm_is_told_to_keep_channels_last_and_its_version_is_recorded(channels_last, mi250):
    before = dict(os.environ)
    with torch_state(replace(resolved()[0], channels_last=channels_last), CUDA):
        environment = describe_environment(CUDA)
    assert environment["variables"].get("PYTORCH_MIOPEN_SUGGEST_NHWC") == ("1" if channels_last else None)
    assert (environment["versions"]["hip"], dict(os.environ)) == ("6.4.1", before)


@pytest.mark.parametrize(("backend", "words"), [(torch.backends.mps, "an Apple GPU"), (torch.xpu, "an Intel GPU")])
def test_taking_the_cpu_beside_another_makers_gpu_is_said(backend, words, monkeypatch):
    monkeypatch.setattr(backend, "is_available", lambda: True)
    assert words in device_warnings(None, [{"device": "cpu"}])[0]
    assert device_warnings("cpu", [{"device": "cpu"}]) == []


def test_no_snapshot_is_asked_of_an_allocator_that_has_none(monkeypatch):
    monkeypatch.setattr(torch.cuda, "get_allocator_backend", lambda: "cudaMallocAsync")
    monkeypatch.setattr(torch.cuda, "memory_snapshot", lambda: pytest.fail("cudaMallocAsync raises here"))
    monkeypatch.setattr(torch.cuda, "reset_peak_memory_stats", lambda _: None)
    monkeypatch.setattr(torch.cuda, "memory_allocated", lambda _: 100)
    monkeypatch.setattr(torch.cuda, "max_memory_allocated", lambda _: 350)
    peak = memory.PeakMemory(CUDA)
    with peak.watch():
        pass
    assert peak.bytes == 250


def test_nccls_barrier_names_this_ranks_gpu(monkeypatch):
    calls = []
    monkeypatch.setattr(ranks.idist, "backend", lambda: "nccl")
    monkeypatch.setattr(torch.cuda, "current_device", lambda: 5)
    monkeypatch.setattr(torch.distributed, "barrier", lambda **options: calls.append(options))
    ranks.barrier()
    assert calls == [{"device_ids": [5]}]
