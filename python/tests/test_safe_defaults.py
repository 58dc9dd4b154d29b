"""Tests that error-prone calls return the correct result, or an error that names the remedy."""

import functools
import multiprocessing
import os
import pickle
import subprocess
import sys
import threading
from pathlib import Path

import numpy as np
import pytest
import slabwise
import torch
from support import generate_labels, write_rounding_model

pytestmark = pytest.mark.usefixtures("working_directory")

IMAGE = generate_labels()[None].astype(np.float32)


@pytest.mark.parametrize(
    "wrap_network",
    [
        lambda network: network,
        lambda network: network.forward,
        lambda network: lambda windows: network(windows),
        lambda network: functools.partial(network),
    ],
)
def test_module_runs_in_evaluation_mode_and_submodule_modes_are_restored(wrap_network):
    torch.manual_seed(0)
    layers = [
        torch.nn.Conv3d(1, 4, 1),
        torch.nn.BatchNorm3d(4),
        torch.nn.Dropout(),
        torch.nn.Conv3d(4, 3, 1),
    ]
    network, image = torch.nn.Sequential(*layers), 10 * torch.randn(1, 8, 8, 8)
    expected = network.eval()(image[None])[0].argmax(0)
    network.train()[3].eval()
    assert torch.equal(slabwise.segment(image, wrap_network(network), 8).long(), expected)
    with pytest.raises(RuntimeError):
        slabwise.segment(torch.randn(2, 8, 8, 8), wrap_network(network), 8)
    assert [module.training for module in network.modules()] == [True, True, True, True, False]
    assert network[1].num_batches_tracked == 0


@pytest.mark.parametrize("channel_count", [1, 3])
def test_sigmoid_inside_the_model_is_an_error_that_names_the_option(channel_count):
    def compute_probabilities(windows):
        return torch.sigmoid(10 * windows - 15).repeat(1, channel_count, 1, 1, 1)

    image = torch.tensor(IMAGE)
    with pytest.raises(slabwise.SlabwiseError, match="sigmoid=True"):
        slabwise.segment(image, compute_probabilities, 8)
    assert np.array_equal(
        slabwise.segment(image, compute_probabilities, 8, sigmoid=True) > 0, IMAGE[0] == 2
    )


@pytest.mark.parametrize("keepdims", [False, True])
def test_callable_that_returns_labels_is_an_error(keepdims):
    def compute_labels(windows):
        return (-abs(windows - np.arange(3).reshape(-1, 1, 1, 1))).argmax(1, keepdims=keepdims)

    with pytest.raises(slabwise.SlabwiseError, match="sigmoid="):
        slabwise.segment(IMAGE, compute_labels, 8)


def test_softmax_outputs_and_logits_in_the_unit_interval_are_accepted():
    logits = torch.rand(3, 16, 16)
    assert torch.equal(slabwise.segment(logits, lambda x: x, 8).long(), logits.argmax(0))
    assert torch.equal(
        slabwise.segment(logits, lambda x: x.softmax(1), 16).long(), logits.argmax(0)
    )
    assert np.array_equal(slabwise.segment(IMAGE, lambda x: x, 8), IMAGE[0] > 0)


def test_batch_of_2d_images_is_not_treated_as_a_volume():
    predicted = np.zeros((4, 64, 64), np.uint8)
    predicted[0, :40, :40] = 1
    ground_truth = predicted.copy()
    ground_truth[1:, :3, :3] = 1
    scores = slabwise.Scores(2)
    with pytest.raises(slabwise.SlabwiseError, match="spatial_dims"):
        scores.add(predicted, ground_truth)
    scores.add(predicted, ground_truth, spatial_dims=2, name=list("abcd"))
    scores.add(predicted, ground_truth, (1, 1))
    scores.add(predicted[:, None], ground_truth[:, None])
    assert scores.values()[:, 0].tolist() == [1, 0, 0, 0] * 3 and scores.cases[:4] == list("abcd")
    scores.reset()
    scores.add(predicted, ground_truth, spatial_dims=3)
    assert scores.values().tolist() == [[3200 / 3227]]


@pytest.mark.parametrize("has_names", [False, True])
def test_case_that_a_sampler_repeats_counts_once(has_names):
    scores_by_rank = [slabwise.Scores(3), slabwise.Scores(3)]
    for rank_scores, seeds in zip(scores_by_rank, [(0, 2), (1, 0)]):
        for seed in seeds:
            labels = generate_labels(seed=seed)
            rank_scores.add(
                np.roll(labels, seed, 0), labels, name=f"case {seed}" if has_names else None
            )
    scores_by_rank[0].extend(pickle.loads(pickle.dumps(scores_by_rank[1])))
    assert len(scores_by_rank[0]) == 3


def test_model_keeps_its_weights_when_its_file_is_replaced():
    model = slabwise.Model(write_rounding_model(class_count=3))
    write_rounding_model(class_count=2)
    for options in ({}, {"overlap": 0.5}, {}):
        assert np.array_equal(slabwise.segment(IMAGE, model, **options), IMAGE[0])
    with pytest.raises(slabwise.SlabwiseError, match="has changed"):
        pickle.loads(pickle.dumps(model))


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.skipif("fork" not in multiprocessing.get_all_start_methods(), reason="no fork")
def test_model_is_usable_in_a_child_forked_during_concurrent_use():
    model = slabwise.Model(write_rounding_model(), device="cpu")
    is_finished = threading.Event()

    def use_model():
        while not is_finished.is_set():
            slabwise.segment(np.zeros((1, 48, 48, 48)), model)

    def check_labels():
        assert np.array_equal(slabwise.segment(IMAGE, model), IMAGE[0])

    thread = threading.Thread(target=use_model)
    thread.start()
    children = [
        multiprocessing.get_context("fork").Process(target=check_labels, daemon=True)
        for _ in range(3)
    ]
    for child in children:
        is_finished.wait(0.1)
        child.start()
    is_finished.set()
    for task in (thread, *children):
        task.join(60)
    assert [child.exitcode for child in children] == [0, 0, 0]


MOCK_GPU_DIRECTORY = Path(__file__).parents[2] / "target/cuda/mock-gpu"


@pytest.mark.skipif(not MOCK_GPU_DIRECTORY.is_dir(), reason="run tests/cuda/prepare once")
def test_cuda_raises_immediately_in_a_child_forked_after_driver_initialization():
    # The parent requests a nonexistent GPU, which loads the driver without compiling kernels.
    program = """
import os, slabwise
def print_error(device):
    try:
        slabwise.Model("ct-tissue", device=device)
    except slabwise.SlabwiseError as error:
        print(error, flush=True)
print_error("cuda:99")
if os.fork() == 0:
    print_error("cuda")
    print(slabwise.Model("ct-tissue").device, flush=True)
    os._exit(0)
os.wait()
"""
    environment = os.environ | {"SLABWISE_CUDA_PATH": str(MOCK_GPU_DIRECTORY)}
    command = [sys.executable, "-c", program]
    lines = subprocess.check_output(command, env=environment, text=True, timeout=120).splitlines()
    assert "there is no cuda:99" in lines[0] and "spawn" in lines[1] and lines[2].startswith("cpu")
