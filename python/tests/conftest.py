from pathlib import Path

import pytest
import torch

REPOSITORY_ROOT = Path(__file__).parents[2]


@pytest.fixture
def repository_root():
    return REPOSITORY_ROOT


@pytest.fixture
def data_directory():
    return REPOSITORY_ROOT / "tests" / "data"


@pytest.fixture
def create_network():
    """Returns a factory of seeded two-convolution networks, whose labels depend on the window."""

    def create_seeded_network(rank, channel_count=2, class_count=4):
        torch.manual_seed(0)
        conv_class = {2: torch.nn.Conv2d, 3: torch.nn.Conv3d}[rank]
        layers = (
            conv_class(channel_count, 6, 3, padding=1),
            torch.nn.Tanh(),
            conv_class(6, class_count, 3, padding=1),
        )
        return torch.nn.Sequential(*layers).eval()

    return create_seeded_network


@pytest.fixture(scope="session", autouse=True)
def cache_directory(tmp_path_factory):
    """Redirects the user's cache directory, in which runs store their input paths."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("XDG_CACHE_HOME", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture
def working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return tmp_path
