import atexit
import os
import shutil
import tempfile
from pathlib import Path

import pytest
import torch
from hypothesis import settings

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")

# The servers and commands that a test process starts share its compiled kernels, and no earlier run's.
# The chart's containers have only their own variables, and so compile as a user's do.
os.environ |= {"TESTS_SHARE_KERNELS": "1", "NUMBA_CACHE_DIR": tempfile.mkdtemp(prefix="kernels-")}
atexit.register(shutil.rmtree, os.environ["NUMBA_CACHE_DIR"])

if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"  # read when Triton is first imported


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        # The long tests beside this file share nothing, and run last: as one group they would idle a core.
        alone = item.path.parent == Path(__file__).parent
        item.add_marker(pytest.mark.xdist_group(item.path.stem if alone else item.path.parent.name))


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs an NVIDIA GPU")


@pytest.fixture(scope="session")
def backbone():
    """ResNet-18 with random weights."""
    from tests.backbones import random_backbone  # not above, because timm imports Triton

    return random_backbone("resnet18")


@pytest.fixture(scope="session")
def backbone_file(backbone, tmp_path_factory):
    path = tmp_path_factory.mktemp("backbone") / "resnet18.safetensors"
    backbone.save(path)
    return path
