import pytest
import torch

import fp8_inductor  # noqa: F401  (registers the backend in a plain checkout)
from tests.support.running import through_reference

HAS_FP8_GPU = torch.cuda.is_available() and torch.cuda.get_device_capability() >= (8, 9)


def pytest_collection_modifyitems(items):
    for item in items:
        if item.get_closest_marker("gpu") and not HAS_FP8_GPU:
            item.add_marker(pytest.mark.skip(reason="needs a GPU with FP8 units"))


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.compiler.reset()
    torch.manual_seed(0)


@pytest.fixture
def graphs():
    """The backend's passes and the partitioner run as usual, and their graphs run through the twins: no C++."""
    with through_reference() as graphs:
        yield graphs


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    """The twins on the CPU, and the whole of Inductor on a GPU. Pass `fp8.force`, since tests are small."""
    if request.param == "cpu":
        request.getfixturevalue("graphs")
    with torch.device(request.param):
        yield request.param
