import shutil
import sys

import pytest
from support.library import Library, device

from poolkit.__main__ import main


@pytest.fixture(scope="session")
def folder(tmp_path_factory):
    """What `build-library` wrote, with every warning an error."""
    if sys.platform != "linux" or not shutil.which("cc"):
        pytest.skip("the C library needs Linux and a C compiler")
    path = tmp_path_factory.mktemp("library") / "with space"
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("CC", "cc -Werror")
        assert main(["build-library", str(path)]) == 0
    return path


@pytest.fixture(scope="session")
def lib(folder):
    return Library(folder)


@pytest.fixture
def handle(lib):
    with device("cpu"):
        return lib.new("")
