import numpy
import pytest

from poolkit.compat.caffe2 import workspace


class Arrays:
    """Moves NumPy arrays to one framework and device, and back."""

    def __init__(self, kind):
        self.kind, self.on_gpu = kind, kind in ("cupy", "torch-cuda")

    def put(self, array):
        if self.kind == "cupy":
            return pytest.importorskip("cupy").asarray(array)
        if self.kind == "numpy":
            return array
        import torch

        return torch.tensor(array, device="cuda" if self.on_gpu else "cpu")

    def get(self, array):
        like = self.put(numpy.zeros(1))
        assert (type(array), array.device) == (type(like), like.device)
        if self.kind == "cupy":
            return array.get()
        return array if self.kind == "numpy" else array.cpu().numpy()


@pytest.fixture(
    params=[
        "torch-cpu",
        pytest.param("cupy", marks=pytest.mark.gpu),
        pytest.param("torch-cuda", marks=pytest.mark.gpu),
    ]
)
def foreign(request):
    """Each kind of array but NumPy's."""
    return Arrays(request.param)


@pytest.fixture
def host():
    return Arrays("numpy")


@pytest.fixture
def cudnn_calls(monkeypatch):
    """The calls that reach poolkit.cudnn, like "PoolingDescriptor.forward". They still run."""
    from poolkit import cudnn

    calls = []

    def spy(descriptor, name):
        method = getattr(descriptor, name)

        def noted(*args, **kwargs):
            calls.append(f"{descriptor.__name__}.{name}")
            return method(*args, **kwargs)

        monkeypatch.setattr(descriptor, name, noted)

    for descriptor in (cudnn.PoolingDescriptor, cudnn.ActivationDescriptor):
        spy(descriptor, "forward")
        spy(descriptor, "backward")
    return calls


@pytest.fixture(autouse=True)
def empty_workspace():
    workspace.ResetWorkspace()
