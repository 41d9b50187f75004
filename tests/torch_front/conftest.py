import pytest
import torch

collect_ignore = ["opinfo.py"]  # a script, which must not be imported in the search for doctests


@pytest.fixture(autouse=True)
def _seeded_on_one_thread():
    # On tiny tensors and a busy machine, PyTorch's threads do little but wait for each other.
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    torch.manual_seed(0)
    yield
    torch.set_num_threads(threads)


@pytest.fixture
def compiler():
    """Dynamo's caches and counts of recompilations belong to code objects, which tests share."""
    torch.compiler.reset()
