import pytest

from tests.support import simulated


@pytest.fixture(params=[False, True], ids=["like a GPU", "like MPS"])
def any_device(request):
    with simulated.simulation(like_mps=request.param) as simulation:
        yield simulation
