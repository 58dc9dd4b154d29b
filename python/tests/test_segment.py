"""Compares `segment` on Python models with MONAI and with values derived by arithmetic."""

import itertools
import random
import threading

import numpy as np
import pytest
import slabwise
import torch
from monai.data import MetaTensor
from monai.inferers import sliding_window_inference

DEVICES = [
    "cpu",
    pytest.param("cuda", marks=pytest.mark.skipif(not torch.cuda.is_available(), reason="no GPU")),
]


def compute_monai_logits(image, network, window, overlap=0.25, mode="gaussian", **options):
    with torch.no_grad():
        logits = sliding_window_inference(image[None], window, 1, network, overlap, mode, **options)
    return logits[0]


def assert_labels_are_argmax(labels, logits):
    """Accepts any label whose logit is within 1e-5 of the maximum."""
    assert labels.shape == logits.shape[1:] and labels.dtype == torch.uint8
    label_logits = logits.gather(0, labels[None].long())[0]
    assert (logits.amax(0) - label_logits).max() <= 1e-5


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("seed", range(20))
def test_labels_match_monai(create_network, seed, device):
    rng = random.Random(seed)
    rank = rng.choice((2, 3))
    network, window = create_network(rank), [rng.randint(4, 12) for _ in range(rank)]
    image = torch.randn(2, *(rng.randint(size // 2 + 2, 25) for size in window))
    overlap = rng.choice((0.0, 0.5, [rng.random() * 0.7 for _ in range(rank)]))
    blend = rng.choice(("gaussian", "constant"))
    padding = rng.choice(("zero", "reflect", "replicate", "circular"))
    mode = padding.replace("zero", "constant")
    logits = compute_monai_logits(image, network, window, overlap, blend, padding_mode=mode)
    options = {"blend": blend, "padding": padding, "batch_size": rng.randint(1, 5)}
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        assert_labels_are_argmax(
            slabwise.segment(image, network.to(device), window, overlap, **options), logits
        )


def test_defaults_match_the_command_line_and_mirroring_averages_flips(create_network):
    network, image = create_network(3), torch.randn(2, 13, 17, 19)
    for window in (8, (8, -1, None)):
        assert_labels_are_argmax(
            slabwise.segment(image, network, window), compute_monai_logits(image, network, window)
        )

    def average_over_flips(windows):
        flip_axis_sets = [
            axes
            for axis_count in range(4)
            for axes in itertools.combinations((2, 3, 4), axis_count)
        ]
        return sum(network(windows.flip(axes)).flip(axes) for axes in flip_axis_sets) / 8

    labels = slabwise.segment(image, network, (8, 6, 10), mirror=True, batch_size=3)
    assert_labels_are_argmax(labels, compute_monai_logits(image, average_over_flips, (8, 6, 10)))


def generate_input_variants():
    values = np.random.default_rng(0).integers(0, 100, (1, 9, 10, 11))
    record = np.zeros(values.shape, [("pad", "u1"), ("value", "f4")])
    record["value"] = values
    read_only = values.copy()
    read_only.flags.writeable = False
    yield from (
        values.astype(dtype)
        for dtype in ["u1", "i1", "u2", "i2", "u4", "i4", "u8", "f2", "f4", "f8", ">i2", ">f4"]
    )
    yield from (np.asfortranarray(values), values[:, ::-1, :, ::2], record["value"], read_only)
    yield from (np.broadcast_to(values[:, :1], values.shape), values > 50, values.tolist())
    tensor = torch.tensor(values)
    yield from (
        tensor.to(dtype) for dtype in (torch.uint8, torch.half, torch.bfloat16, torch.double)
    )
    yield from (tensor.permute(0, 3, 1, 2), tensor.float().requires_grad_(), MetaTensor(tensor))


@pytest.mark.parametrize("image", list(generate_input_variants()))
def test_any_dtype_and_layout_is_accepted_and_the_array_type_is_preserved(image):
    is_tensor = isinstance(image, torch.Tensor)
    values = image.detach().float().numpy() if is_tensor else np.asarray(image)
    threshold = (float(values.max()) + 0.25) / 2

    def subtract_threshold(windows):
        assert type(windows) is (torch.Tensor if is_tensor else np.ndarray)
        return windows - threshold

    labels = slabwise.segment(image, subtract_threshold, 4)
    assert type(labels) is (torch.Tensor if is_tensor else np.ndarray)
    assert np.array_equal(labels, values[0] > threshold)


def test_labels_above_255_are_uint16():
    image = np.arange(300).reshape(1, 15, 20)
    labels = slabwise.segment(image, lambda x: -abs(x - np.arange(300)[:, None, None]), 8)
    assert labels.dtype == np.uint16 and np.array_equal(labels, image[0])


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_caller_autocast_applies_and_outputs_are_blended_in_f32(create_network, dtype):
    network, image, observed_outputs = create_network(2), torch.randn(2, 30, 40), set()
    network.register_forward_hook(
        lambda _module, _inputs, output: observed_outputs.add((output.dtype, output.requires_grad))
    )
    with torch.autocast("cpu", dtype):
        labels = slabwise.segment(image, network, 16, 0.75)
        assert observed_outputs == {(dtype, False)}
        assert_labels_are_argmax(
            labels, compute_monai_logits(image, lambda x: network(x).float(), 16, 0.75)
        )
    assert torch.is_grad_enabled()


def test_input_is_cast_to_the_dtype_of_the_module(create_network):
    network, image = create_network(2).double(), torch.randn(2, 20, 20)
    for model in (network, network.forward):
        labels = torch.from_numpy(slabwise.segment(image.numpy(), model, 8))
        assert_labels_are_argmax(labels, compute_monai_logits(image.double(), network, 8))


def test_full_size_output_is_selected_from_multiple_outputs():
    image = np.random.default_rng(1).normal(size=(1, 12, 12))
    for model in (lambda x: (-x[..., ::2, ::2], x), lambda x: {"aux": None, "out": x}):
        assert np.array_equal(slabwise.segment(image, model, 8), image[0] > 0)


def test_sigmoid_channels_are_thresholded_as_regions():
    image = torch.randn(2, 12, 12)
    image[0] += 2
    # The second region is smaller, so it is written last and overwrites the first.
    expected = torch.where(image[1] > 0, 2, (image[0] > 0).long())
    sigmoid_network = torch.nn.Sequential(torch.nn.Sigmoid())
    assert torch.equal(slabwise.segment(image, sigmoid_network, 8).long(), expected)
    assert torch.equal(slabwise.segment(image, torch.sigmoid, 8, sigmoid=True).long(), expected)
    labels = slabwise.segment(image, lambda x: x, 8, decide="threshold", threshold=0.9)
    assert torch.equal(labels == 2, image[1].sigmoid() > 0.9)


@pytest.mark.parametrize(
    ("shape", "model", "options", "expected_message"),
    [
        ((1, 1, 8, 8, 8), abs, {"window": 4}, "no batch axis"),
        ((1, 0, 8), abs, {"window": 4}, "empty"),
        ((1, 8, 8), abs, {}, "window"),
        ((1, 8, 8), abs, {"window": (4, 4, 4)}, "3 values"),
        ((1, 8, 8), abs, {"window": 4, "overlap": 1}, "overlap"),
        ((1, 8, 8), abs, {"window": 4, "blend": "gauss"}, "gaussian"),
        ((1, 8, 8), abs, {"window": 4, "batch_size": 0}, "`batch_size=` must be at least 1"),
        ((1, 8, 8), abs, {"window": 4, "spacing": (1, 1)}, "beforehand"),
        ((1, 8, 8), lambda x: x[..., 1:], {"window": 4}, r"\(1, 1, 4, 3\)"),
        ((1, 8, 8), lambda x: x[:1], {"window": 4, "batch_size": 2}, "batch of 2"),
        ((1, 8, 8), lambda x: x * np.nan, {"window": 4}, "NaN"),
    ],
)
def test_invalid_arguments_raise_descriptive_errors(shape, model, options, expected_message):
    with pytest.raises(slabwise.SlabwiseError, match=expected_message):
        slabwise.segment(np.ones(shape), model, **options)


def test_next_batch_is_submitted_before_the_previous_batch_is_blended():
    """Checks the order of events for an asynchronous device, without a GPU."""
    image, events = np.random.default_rng(2).normal(size=(1, 1, 4, 12)), []

    def submit(windows):
        batch_index = sum(event_name == "submit" for event_name, _ in events)
        events.append(("submit", batch_index))
        submitted[batch_index].set()

        def wait():
            assert batch_index == 2 or submitted[batch_index + 1].wait(30)
            events.append(("wait", batch_index))
            return windows

        return wait

    submitted = [threading.Event() for _ in range(3)]
    call_options = {
        "rank": 2,
        "overlaps": None,
        "mirror": False,
        "returns_logits": True,
        "returns_masks": False,
        "may_have_nan": False,
        "batch_size": 1,
        "prefetch_depth": 1,
        "threads": 1,
    }
    keywords, is_bf16 = [("window", "4"), ("overlap", "0")], False
    labels = slabwise._native.segment((image, is_bf16), submit, keywords, call_options)
    assert np.array_equal(labels, image[0] > 0)
    assert events.index(("wait", 0)) < events.index(("submit", 2))
