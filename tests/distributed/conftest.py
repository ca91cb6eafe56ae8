import pytest

from tests.distributed.cases import CASES
from tests.distributed.cases.common import ALONE
from tests.distributed.cases.rules import two_epochs
from tests.distributed.cases.values import everything
from tests.distributed.launches import Outcome
from tests.support.processes import REPO, loopback, run_python


def in_folder(folder, case, *args):
    folder.mkdir(exist_ok=True)
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder)
        return Outcome(folder, [case(*args)])


@pytest.fixture(scope="session")
def alone(tmp_path_factory):
    """`everything` on one process."""
    return in_folder(tmp_path_factory.mktemp("alone"), everything, ALONE)


def launch(folder, ranks):
    run_python("-m", "tests.distributed.ranks", str(ranks), cwd=folder, env=loopback() | {"PYTHONPATH": str(REPO)})
    return folder


@pytest.fixture(scope="session")
def launch_of_2(tmp_path_factory):
    return launch(tmp_path_factory.mktemp("two_ranks"), 2)


@pytest.fixture(scope="session")
def launch_of_4(tmp_path_factory):
    folder = tmp_path_factory.mktemp("four_ranks")
    in_folder(folder / "alone", two_epochs, ALONE)  # the checkpoint that `resumed` starts from
    return launch(folder, 4)


@pytest.fixture
def outcome(request):
    ranks, _ = CASES[request.param]
    return Outcome.read(request.getfixturevalue(f"launch_of_{ranks}") / request.param, ranks)
