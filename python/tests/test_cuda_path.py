"""Tests the transfers and the automatic batch size of a torch model, with mock CUDA streams."""

import contextlib

import pytest
import slabwise
import torch
from monai.inferers import sliding_window_inference
from slabwise import _torch

# The image has 16 windows, the first of which is predicted alone.
WINDOW = (8, 8)
IMAGE = torch.randn(2, 26, 26, generator=torch.Generator().manual_seed(0))


class MockStream:
    """Performs its copies only when their event is awaited, as late as a GPU may."""

    def __init__(self, device=None):
        self.pending_copies = []
        self.follows_model = False

    def wait_stream(self, stream):
        self.follows_model = True

    def record_event(self):
        return self

    def synchronize(self):
        assert self.follows_model
        for destination, source in self.pending_copies:
            destination.copy_(source)


@pytest.fixture(autouse=True)
def mock_cuda(monkeypatch):
    """Makes slabwise treat the CPU as a CUDA device."""

    @contextlib.contextmanager
    def use_stream(stream):
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(
                torch.Tensor,
                "copy_",
                lambda *pair, non_blocking: stream.pending_copies.append(pair),
            )
            yield

    monkeypatch.setattr(_torch, "is_cuda", lambda device: True)
    monkeypatch.setattr(torch.cuda, "Stream", MockStream)
    monkeypatch.setattr(torch.cuda, "current_stream", MockStream)
    monkeypatch.setattr(torch.cuda, "stream", use_stream)
    monkeypatch.setattr(torch.Tensor, "pin_memory", torch.Tensor.clone)
    monkeypatch.setattr(torch.Tensor, "record_stream", lambda tensor, stream: None)
    monkeypatch.setattr(torch, "empty_like", lambda tensor, **_: torch.full_like(tensor, torch.nan))


class RecordingNetwork(torch.nn.Module):
    """Applies `preprocess` and a convolution, and reuses its output like a CUDA graph."""

    def __init__(self, preprocess):
        super().__init__()
        torch.manual_seed(0)
        self.conv = torch.nn.Conv2d(2, 5, 3, padding=1)
        self.preprocess = preprocess
        self.output = torch.empty(32, 5, *WINDOW)
        self.batch_sizes = []

    def forward(self, windows):
        self.output[: len(windows)] = self.conv(self.preprocess(windows))
        self.batch_sizes.append(len(windows))
        return self.output[: len(windows)]


def limit_batch_size(max_size, error):
    def preprocess(windows):
        # In place, so that a retry with the same tensor gives a wrong result.
        windows += 1
        if len(windows) > max_size:
            raise error
        return windows

    return preprocess


@pytest.mark.parametrize(
    ("preprocess", "expected_size"),
    [
        (lambda windows: windows, 15),
        (limit_batch_size(5, torch.cuda.OutOfMemoryError()), 3),
        (limit_batch_size(1, RuntimeError("the shape is fixed")), 1),
        (lambda windows: (windows - windows.mean()) / windows.std(), 1),
        (torch.nn.BatchNorm2d(2, track_running_stats=False), 1),
    ],
)
def test_automatic_batches_give_the_labels_of_single_windows(preprocess, expected_size):
    network = RecordingNetwork(preprocess).eval()
    with torch.no_grad():
        logits = sliding_window_inference(
            IMAGE[None], WINDOW, 1, lambda x: network(x.clone()).clone(), 0.25, "gaussian"
        )
    assert torch.equal(slabwise.segment(IMAGE, network, WINDOW).long(), logits[0].argmax(0))
    assert network.batch_sizes[-1] == expected_size


def test_constant_windows_do_not_hide_that_a_model_mixes_its_batch():
    image = torch.cat([torch.ones(2, 80, 26), IMAGE], 1)
    network = RecordingNetwork(lambda windows: windows - windows.mean())
    expected = slabwise.segment(image, network, WINDOW, batch_size=1)
    assert torch.equal(slabwise.segment(image, network, WINDOW), expected)
    assert network.batch_sizes[-1] == 1


def test_a_compiled_module_is_not_batched():
    wrapped, in_place, forward, eager = (torch.nn.Conv2d(2, 5, 1) for _ in range(4))
    in_place.compile(backend="eager")
    forward.forward = torch.compile(forward.forward, backend="eager")
    modules = [torch.compile(wrapped, backend="eager"), in_place, forward, eager]
    actual = [_torch.supports_automatic_batches(module, None) for module in modules]
    assert actual == [False, False, False, True]


def test_an_explicit_batch_size_is_not_reduced():
    network = RecordingNetwork(limit_batch_size(2, RuntimeError("too large")))
    with pytest.raises(RuntimeError, match="too large"):
        slabwise.segment(IMAGE, network, WINDOW, batch_size=3)


def test_the_inferer_matches_monai():
    network = RecordingNetwork(lambda windows: windows)
    inferer = slabwise.SlidingWindowInferer(WINDOW, 3, mode="gaussian")
    with torch.no_grad():
        expected = sliding_window_inference(
            IMAGE[None], WINDOW, 1, lambda x: network(x).clone(), 0.25, "gaussian"
        )
        torch.testing.assert_close(inferer(IMAGE[None], network), expected)
