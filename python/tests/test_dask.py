"""Tests `slabwise.dask` with a real scheduler and worker processes on the loopback interface."""

import os
import signal
import time
from concurrent.futures import ThreadPoolExecutor

import nibabel
import numpy as np
import pytest
import slabwise
import slabwise.dask
from distributed import Client, LocalCluster


@pytest.fixture(scope="module")
def client():
    options = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0", "memory_limit": "2GB"}
    with (
        LocalCluster(n_workers=2, threads_per_worker=1, **options) as cluster,
        Client(cluster) as dask_client,
    ):
        yield dask_client


@pytest.fixture
def dataset_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    rng = np.random.default_rng(0)
    for directory in "in", "truth":
        (tmp_path / directory).mkdir()
    for index in range(24):
        scan = rng.integers(0, 200, (24, 20, 16), "i2")
        for directory, array in ("in", scan), ("truth", (scan > 90).astype("u1")):
            nibabel.save(nibabel.Nifti1Image(array, np.eye(4)), f"{directory}/{index:02}.nii.gz")
    return tmp_path


def test_results_match_a_local_run_after_a_worker_is_killed(
    client, dataset_directory, data_directory
):
    model, options = data_directory / "probes/above-100-3d.onnx", {"window": 4, "save_labels": True}
    expected = slabwise.validate("in", "truth", model, "alone", **options)
    worker_pid = min(client.run(os.getpid).values())
    with ThreadPoolExecutor() as pool:
        future = pool.submit(slabwise.dask.validate, client, "in", "truth", model, "out", **options)
        while not future.done() and not any(dataset_directory.glob("out/*.nii.gz")):
            time.sleep(0.005)
        os.kill(worker_pid, signal.SIGKILL)
        completed_count = len(list(dataset_directory.glob("out/*.nii.gz")))
        assert future.result().mean("dice") == expected.mean("dice") and 0 < completed_count < 24
    expected_label_paths = list(dataset_directory.glob("alone/*.nii.gz"))
    assert len(expected_label_paths) == 24
    for expected_path in [*expected_label_paths, dataset_directory / "alone/scores.csv"]:
        actual_path = dataset_directory / "out" / expected_path.name
        assert actual_path.read_bytes() == expected_path.read_bytes()
    assert {path.suffix for path in dataset_directory.glob("out/.*")} == {".jsonl"}


def test_failed_case_raises_and_each_worker_caches_at_most_one_model(
    client, dataset_directory, data_directory
):
    client.wait_for_workers(2)
    (dataset_directory / "in/05.nii.gz").write_text("damaged")
    model = slabwise.Model(data_directory / "probes/above-100-3d.onnx", window=8)
    with pytest.raises(slabwise.CasesFailed, match="05.nii.gz") as exception_info:
        slabwise.dask.predict(client, "in", "out", model, shards=5)
    assert sorted(exception_info.value.written) == sorted(dataset_directory.glob("out/*.nii.gz"))
    assert len(exception_info.value.written) == 23 and len(exception_info.value.failures) == 1
    model_counts = client.run(lambda: len(slabwise.dask._models))
    assert model_counts and set(model_counts.values()) <= {0, 1}
