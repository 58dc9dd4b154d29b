"""Compares `sliding_window_inference` and `SlidingWindowInferer` with MONAI's."""

import inspect
import random
import warnings

import pytest
import slabwise
import torch
from monai import inferers
from monai.data import MetaTensor
from monai.utils import BlendMode, PytorchPadMode
from torch.testing import assert_close


def run_and_compare_with_monai(*args, **kwargs):
    with torch.no_grad():
        actual = slabwise.sliding_window_inference(*args, **kwargs)
        expected = inferers.sliding_window_inference(*args, **kwargs)
    assert type(actual) is type(expected)
    assert_close(actual, expected)
    return actual


def compute_varying_logits(windows):
    """Returns logits that vary between windows and between the voxels of a window."""
    cumulative_cosines = windows.flatten(1).cumsum(1).view_as(windows).cos()
    return torch.cat([cumulative_cosines, windows.flip(-1)], 1)


@pytest.mark.parametrize("name", ["sliding_window_inference", "SlidingWindowInferer"])
def test_parameters_and_defaults_match_monai(name):
    actual, expected = (inspect.signature(getattr(module, name)) for module in (slabwise, inferers))
    assert expected.parameters
    assert [(parameter.name, parameter.default) for parameter in actual.parameters.values()] == [
        (parameter.name, parameter.default) for parameter in expected.parameters.values()
    ]


@pytest.mark.parametrize("seed", range(40))
def test_logits_match_monai(seed):
    rng = random.Random(seed)
    torch.manual_seed(seed)
    rank = rng.randint(1, 4)
    window = [rng.choice((-1, 1, 3, 4, 7)) for _ in range(rank)]
    shape = (rng.randint(1, 3), 2, *(rng.randint(4, 11) for _ in range(rank)))
    padding = rng.choice(list(PytorchPadMode)) if rank < 4 else "constant"
    run_and_compare_with_monai(
        torch.randn(shape, dtype=rng.choice((torch.float32, torch.float64))),
        window,
        rng.randint(1, 7),
        compute_varying_logits,
        overlap=[rng.random() * 0.6 for _ in range(rank)],
        mode=rng.choice(list(BlendMode)),
        sigma_scale=[0.1 + rng.random() for _ in range(rank)],
        padding_mode=padding,
        cval=2.0 * (padding == "constant"),
    )


@pytest.mark.parametrize("size", [(24, 36), (8, 20)])
def test_multiple_outputs_at_different_resolutions_match_monai(size):
    def compute_multiscale_logits(x):
        return (
            compute_varying_logits(x),
            compute_varying_logits(x[..., ::4, ::4]),
            compute_varying_logits(x.repeat_interleave(2, -1)),
        )

    image = torch.randn(2, 1, *size)
    run_and_compare_with_monai(image, 16, 3, compute_multiscale_logits, mode="gaussian")
    run_and_compare_with_monai(
        image, 16, 3, lambda x: dict(zip("acb", compute_multiscale_logits(x))), mode="gaussian"
    )
    run_and_compare_with_monai(image, 16, 3, lambda x: [x])


def test_weight_map_process_fn_coordinates_and_extra_arguments_match_monai():
    image, weights = torch.randn(2, 1, 9, 14), torch.rand(6, 6) + 0.1
    run_and_compare_with_monai(image, 6, 2, compute_varying_logits, roi_weight_map=weights)
    run_and_compare_with_monai(
        image,
        6,
        2,
        compute_varying_logits,
        process_fn=lambda outputs, x, window_weights: ([outputs[0] * 2], window_weights * weights),
    )
    run_and_compare_with_monai(
        image,
        (12, 6),
        2,
        lambda x, condition, offset: x * condition + offset,
        condition=image + 1,
        offset=3,
    )

    def add_coordinates(x, window_slices):
        offsets = torch.tensor([slices[0].start + slices[3].stop for slices in window_slices])
        return x + offsets.view(-1, 1, 1, 1)

    run_and_compare_with_monai(image, 6, 4, add_coordinates, with_coord=True)


def test_inferer_class_applies_its_settings_and_preserves_metatensor_metadata():
    image = MetaTensor(torch.randn(1, 1, 9, 9, 9), affine=torch.diag(torch.tensor([2, 3, 4, 1.0])))
    expected = run_and_compare_with_monai(image, 4, 2, compute_varying_logits, 0.5, "gaussian")
    actual = slabwise.SlidingWindowInferer(4, 2, 0.5, "gaussian")(image, compute_varying_logits)
    assert torch.equal(actual, expected) and torch.equal(actual.affine, image.affine)


def test_result_is_on_the_requested_device():
    image = torch.ones(1, 1, 9, 9)
    assert slabwise.sliding_window_inference(image, 4, 1, abs, device="meta").is_meta
    assert slabwise.SlidingWindowInferer(4, cpu_thresh=1)(image, abs, device="meta").is_meta


def test_warning_is_issued_where_monai_would_track_gradients(create_network):
    network, image = create_network(2), torch.randn(1, 2, 9, 9)
    for inputs, model in [
        (image, network),
        (image, lambda x: network(x)),
        (image.clone().requires_grad_(), abs),
    ]:
        with pytest.warns(UserWarning, match="gradients") as caught_warnings:
            assert not slabwise.sliding_window_inference(inputs, 4, 1, model).requires_grad
        assert len(caught_warnings) == 1
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        slabwise.sliding_window_inference(image, 4, 1, network.requires_grad_(False))


@pytest.mark.parametrize(
    ("options", "expected_message"),
    [
        ({"roi_size": (4, 4, 4)}, "5 dimensions"),
        ({"overlap": 1.0}, "overlap"),
        ({"overlap": (0.1,)}, "overlap has 1 values; expected 2"),
        ({"mode": "hann"}, "gaussian"),
        ({"predictor": lambda x: x[:, 0]}, "expected a batch axis, a channel axis"),
        ({"predictor": lambda x: x[:1]}, "batch of 2"),
        ({"roi_weight_map": torch.ones(4)}, "weights"),
    ],
)
def test_invalid_arguments_raise_descriptive_errors(options, expected_message):
    default_arguments = {
        "inputs": torch.ones(1, 1, 9, 9),
        "roi_size": 4,
        "sw_batch_size": 2,
        "predictor": abs,
    }
    with pytest.raises(ValueError, match=expected_message):
        slabwise.sliding_window_inference(**default_arguments | options)
