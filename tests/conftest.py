import contextlib
import gc

import pytest
import torch
from torch._inductor.cpu_vec_isa import VecISA

import fp8_inductor  # noqa: F401  (registers the backend in a plain checkout)
from fp8_inductor.kernels.cards import targets
from tests.support.running import through_reference
from tests.support.tiers import mark_samples

HAS_FP8_GPU = torch.cuda.is_available() and torch.cuda.get_device_capability() >= (8, 9)


def pytest_configure():
    # Inductor builds a probe for each instruction set. To load each, torch 2.11 would import itself in a new process.
    VecISA._avx_py_load = ""


@pytest.hookimpl(tryfirst=True)  # before `-m` selects
def pytest_collection_modifyitems(items):
    mark_samples(items)
    # The longest tests start first, so that xdist's workers finish together. xdist puts the large groups before them.
    items.sort(key=lambda item: [not item.get_closest_marker(mark) for mark in ("longest", "pretrained", "slow")])
    for item in items:
        if item.get_closest_marker("gpu") and not HAS_FP8_GPU:
            item.add_marker(pytest.mark.skip(reason="needs a GPU with FP8 units"))


def pytest_collection_finish():
    gc.freeze()  # What the imports made stays, so no collection need look at it again.


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.compiler.reset()
    torch.manual_seed(0)
    targets._detected.clear()  # Tests stand in for cards.


@pytest.fixture
def graphs():
    """The backend's passes and the partitioner run as usual, and their graphs run through the references: no C++."""
    with through_reference() as graphs:
        yield graphs


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    """The references on the CPU, and the whole of Inductor on a GPU. Pass `fp8.force`, since tests are small."""
    if request.param == "cpu":
        request.getfixturevalue("graphs")
    # A default device is a function mode, which Dynamo would trace around every op.
    with contextlib.nullcontext() if request.param == "cpu" else torch.device(request.param):
        yield request.param
