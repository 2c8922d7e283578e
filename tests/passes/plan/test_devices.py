"""Each kind of device. Cards are stood in for by their properties, and the tensors on them are fake."""

import types
import warnings

import pytest
import torch
from torch import nn
from torch._dynamo.exc import BackendCompilerFailed
from torch._subclasses import FakeTensorMode

import fp8_inductor
from fp8_inductor.kernels.cards.targets import TARGETS, detect
from fp8_inductor.kernels.matmul import probe
from tests.support import cases
from tests.support.cases import assert_all_fp8, fp8, matmuls, reasons
from tests.support.programs import Lambda, tokens

CARDS = {
    "NVIDIA H100 80GB HBM3": (9, 0),
    "NVIDIA H200": (9, 0),
    "NVIDIA L40S": (8, 9),
    "NVIDIA GeForce RTX 4090": (8, 9),
    "NVIDIA B200": (10, 0),
    "NVIDIA A100-SXM4-80GB": (8, 0),
    "Tesla T4": (7, 5),
}


@pytest.fixture
def install(monkeypatch, graphs):
    def install(name):
        major, minor = CARDS[name]
        card = types.SimpleNamespace(name=name, major=major, minor=minor, multi_processor_count=128)
        monkeypatch.setattr(torch.cuda, "get_device_properties", lambda *_: card)

    return install


def run_fake(build, *shape, **options):
    """Runs an inference step with no data, and returns the backend's warnings."""
    with FakeTensorMode(), torch.no_grad(), warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        model = build()
        compiled = fp8(model, **{"strict": False, "force": False, **options})
        for extra in (0, 1):  # The second call compiles again, and must not warn again.
            compiled(torch.empty(shape[0] + extra, *shape[1:], device="cuda:0", dtype=torch.bfloat16))
    return [str(each.message) for each in caught if "fp8_inductor" in str(each.message)]


def on_card(width, outputs):
    return nn.Linear(width, outputs, device="cuda:0", dtype=torch.bfloat16)


def large_mlp():
    return Lambda(lambda m, x: m.down(m.up(x).relu()), up=on_card(4096, 16384), down=on_card(16384, 4096))


@pytest.mark.internals_sample
@pytest.mark.parametrize("works", [True, False])
def test_hopper_writes_fp8_from_a_matmul_if_its_triton_can(install, monkeypatch, works):
    install("NVIDIA H100 80GB HBM3")
    monkeypatch.setattr(probe, "specializes", lambda _: works)
    assert not run_fake(large_mlp, 8192, 4096, force=True)
    assert_all_fp8()
    assert ("writes FP8" in matmuls("up")[0]["kernel"]) == works
    assert cases.operand("down", "input")["scale_source"] == ("proven" if works else "measured")


@pytest.mark.parametrize("target", TARGETS.values(), ids=TARGETS)
def test_each_target_is_found_by_its_drivers_name(install, target):
    install(next(name for name in CARDS if target.name in name.lower()))
    found = detect(torch.device("cuda"))
    assert (found.capability, found.bandwidth) == (target.capability, target.bandwidth)


@pytest.mark.internals
def test_a_gpu_converts_large_matmuls(install):
    install("NVIDIA H100 80GB HBM3")
    assert not run_fake(large_mlp, 8192, 4096)
    assert_all_fp8()


@pytest.mark.parametrize(
    ("name", "capability", "units", "megahertz", "memory", "teraflops", "terabytes"),
    [  # The memory is its megahertz and bits. The last two are the data sheet's peaks for dense bf16 and for memory.
        ("NVIDIA H200", (9, 0), 132, 1980, (3201, 6016), 989, 4.8),
        ("NVIDIA H100 PCIe", (9, 0), 114, 1755, (1593, 5120), 756, 2.0),
        ("NVIDIA H100 80GB HBM3 MIG 3g.40gb", (9, 0), 60, 1980, (2619, 2560), 989 * 60 / 132, 3.35 / 2),
        ("NVIDIA H20", (9, 0), 78, 1980, (2619, 6144), 148, 4.0),
        ("NVIDIA GeForce RTX 5090", (12, 0), 170, 2407, (14001, 512), 209, 1.79),
    ],
)
def test_a_cards_rates_follow_its_own_properties(
    monkeypatch, name, capability, units, megahertz, memory, teraflops, terabytes
):
    clocks = {"clock_rate": 1000 * megahertz, "memory_clock_rate": 1000 * memory[0], "memory_bus_width": memory[1]}
    major, minor = capability
    card = types.SimpleNamespace(name=name, major=major, minor=minor, multi_processor_count=units, **clocks)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda *_: card)
    found = detect(torch.device("cuda"))
    assert found.bf16_flops == pytest.approx(0.7e12 * teraflops, rel=0.1)
    assert found.bandwidth == pytest.approx(0.81e12 * terabytes, rel=0.05)
    assert (found.bandwidth == TARGETS["h200"].bandwidth) == (name == "NVIDIA H200")
    del card.clock_rate, card.memory_clock_rate  # which are read only once
    assert detect(torch.device("cuda")) == found


def test_a_gpu_leaves_small_matmuls_alone_and_says_so_once(install):
    install("NVIDIA H100 80GB HBM3")
    (warning,) = run_fake(lambda: Lambda(lambda m, x: m.fc(x), fc=on_card(256, 256)), 16, 256)
    assert "Nothing that has been compiled so far runs in FP8" in warning and "on 16 tokens" in warning
    assert "slower" in reasons()["fc"]


@pytest.mark.internals_sample
@pytest.mark.parametrize("name", ["NVIDIA GeForce RTX 4090", "NVIDIA B200"])
def test_other_cards_with_fp8_use_the_library(install, name):
    install(name)
    assert not run_fake(large_mlp, 8192, 4096)
    assert_all_fp8()
    assert {row["kernel"] for row in matmuls()} == {"library"}


@pytest.mark.internals_sample
@pytest.mark.parametrize("name", ["NVIDIA A100-SXM4-80GB", "Tesla T4"])
def test_a_card_without_fp8_gets_one_warning_and_plain_inductor(install, graphs, name):
    install(name)
    (warning,) = run_fake(large_mlp, 8192, 4096, force=True, target="h100")
    assert name in warning and "compute capability 8.9" in warning
    assert set(reasons().values()) == {f"{name} has no FP8 units"}
    assert graphs.ran and not graphs.fp8_matmuls
    torch.compiler.reset()
    with pytest.raises(BackendCompilerFailed, match="no FP8 units"):
        run_fake(large_mlp, 8192, 4096, strict=True)


def test_rocm_does_not_pass_for_hopper(install, monkeypatch):
    install("NVIDIA H100 80GB HBM3")
    monkeypatch.setattr(torch.version, "hip", "6.4")
    assert not detect(torch.device("cuda:0")).has_fp8


def test_a_model_partly_on_the_cpu(install):
    install("NVIDIA H100 80GB HBM3")

    def build():
        parts = {"near": on_card(64, 64), "far": nn.Linear(64, 64, dtype=torch.bfloat16)}
        return Lambda(lambda m, x: m.far(m.near(x).cpu()), **parts)

    (warning,) = run_fake(build, 32, 64, force=True)
    assert "on the CPU" in warning and "H100" in warning
    assert reasons() == {"near": "", "far": "it is on the CPU, in a model that is on a GPU"}


def test_the_cpu_emulates_at_any_size_with_one_notice(graphs):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for width in (16, 32):
            fp8(cases.one_linear(width, 16), force=False, dynamic=False)(tokens(2, width))
    assert sum("On the CPU, FP8 is emulated" in str(each.message) for each in caught) == 1
    assert graphs.fp8_matmuls == 2
    assert {row["kernel"] for row in matmuls()} == {"emulated"}
    assert "emulated" in str(fp8_inductor.report())


def test_a_target_without_fp8_converts_nothing(graphs):
    fp8(cases.one_linear(), target="a100")(tokens(8, 256))
    assert reasons() == {"fc": "a100 has no FP8 units"}
