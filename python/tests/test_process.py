"""Tests imports, exceptions, threads, signals and child processes in the caller's process."""

import multiprocessing
import os
import signal
import subprocess
import sys
import threading
import traceback

import nbclient
import nbformat
import numpy as np
import pytest
import slabwise
from support import generate_smooth_noise, read_nifti, write_nifti

# Takes hours to segment, but is a broadcast scalar that uses no memory.
HUGE_IMAGE = np.broadcast_to(np.float32(0), (1, 8000, 128, 128))
SMALL_IMAGE = np.random.default_rng(0).normal(size=(1, 20, 20, 20))
RECIPE = {"mean": 20, "std": 150, "window": (16, 12, 16), "device": "cpu"}


def test_import_and_use_neither_import_torch_nor_start_a_process():
    program = """
import sys
process_events = []
sys.addaudithook(lambda event, _: event.startswith(("subprocess", "os.fork", "os.posix_spawn"))
                 and process_events.append(event))
import numpy as np, os, slabwise
image = np.ones((1, 9, 9, 9))
tissue = slabwise.segment(image, "ct-tissue", affine=np.eye(4))
slabwise.Scores().add(slabwise.segment(image, abs, 4), tissue)
assert "torch" not in sys.modules and not process_events and os.times().children_user == 0
"""
    subprocess.run([sys.executable, "-c", program], check=True)


def test_model_exception_propagates_unchanged():
    class ModelException(BaseException):
        pass

    exception, calling_threads = ModelException("third call"), []

    def fail_on_third_call(windows):
        calling_threads.append(threading.current_thread())
        if len(calling_threads) == 3:
            raise exception
        return windows

    with pytest.raises(ModelException) as exception_info:
        slabwise.segment(SMALL_IMAGE, fail_on_third_call, 4)
    assert exception_info.value is exception and calling_threads == [threading.current_thread()] * 3
    assert traceback.extract_tb(exception.__traceback__)[-1].name == "fail_on_third_call"


@pytest.fixture
def scan_path(working_directory):
    return write_nifti("scan.nii.gz", 150 * generate_smooth_noise((20, 16, 20)))


@pytest.fixture
def model_path(data_directory):
    return data_directory / "parity/volume.onnx"


def test_missing_input_raises_file_not_found_error(scan_path, model_path):
    with pytest.raises(FileNotFoundError, match=r"missing\.nii\.gz"):
        slabwise.predict("missing.nii.gz", "labels", model_path, **RECIPE)


def test_missing_model_raises_file_not_found_error(scan_path):
    with pytest.raises(FileNotFoundError, match=r"missing\.onnx"):
        slabwise.Model("missing.onnx")
    with pytest.raises(FileNotFoundError, match=r"missing\.onnx"):
        slabwise.predict(scan_path, "labels", "missing.onnx")


def test_unknown_keyword_raises_type_error_with_a_suggestion(scan_path, model_path):
    expected_message = "'overlapp'; did you mean 'overlap'"
    with pytest.raises(TypeError, match=expected_message):
        slabwise.Model(model_path, overlapp=0.5)
    with pytest.raises(TypeError, match=expected_message):
        slabwise.predict(scan_path, "labels", model_path, overlapp=0.5)


@pytest.mark.parametrize(
    ("keyword", "value"),
    [("overlap", "half"), ("blend", "hann"), ("mirror", "maybe"), ("no_mirror", "maybe")],
)
def test_invalid_value_error_names_the_keyword_and_no_flag(scan_path, model_path, keyword, value):
    for call in (
        lambda: slabwise.Model(model_path, **{keyword: value}),
        lambda: slabwise.predict(scan_path, "labels", model_path, **{keyword: value}),
    ):
        with pytest.raises(slabwise.SlabwiseError) as exception_info:
            call()
        message = str(exception_info.value)
        assert f"`{keyword}=`" in message and value in message and "--" not in message


def test_no_mirror_true_equals_mirror_false(scan_path, model_path):
    # The model enables mirroring, so an ignored keyword would produce the mirrored labels.
    model = slabwise.Model(model_path, mirror=True, **RECIPE)

    def predict_labels(output_directory, **options):
        (output_path,) = slabwise.predict(scan_path, output_directory, model, **options)
        return read_nifti(output_path)

    expected = predict_labels("mirror_false", mirror=False)
    assert np.array_equal(predict_labels("no_mirror_true", no_mirror=True), expected)
    assert not np.array_equal(predict_labels("mirrored"), expected)


def test_overwrite_false_is_accepted_and_keeps_a_completed_output(scan_path, model_path):
    (output_path,) = slabwise.predict(scan_path, "labels", model_path, overwrite=False, **RECIPE)
    modification_time = output_path.stat().st_mtime_ns
    output_paths = slabwise.predict(scan_path, "labels", model_path, overwrite=False, **RECIPE)
    assert output_paths == [output_path] and output_path.stat().st_mtime_ns == modification_time


def test_gil_is_released_and_sigint_cancels_inference(repository_root, tmp_path):
    """The timer thread can send SIGINT only if the GIL is released."""
    # A shell starts background jobs with SIGINT ignored.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    model, scan = (
        slabwise.Model("ct-tissue", device="cpu"),
        repository_root / "samples/phantom.nii.gz",
    )
    for run_inference in (
        lambda: slabwise.segment(HUGE_IMAGE, model, overlap=0.9, affine=np.diag([3, 3, 3, 1])),
        lambda: slabwise.segment(HUGE_IMAGE, abs, 32, overlap=0.9),
        lambda: slabwise.predict(scan, tmp_path, model, overlap=0.99, mirror=True),
    ):
        threading.Timer(0.5, os.kill, (os.getpid(), signal.SIGINT)).start()
        with pytest.raises(KeyboardInterrupt):
            run_inference()
    assert [path.suffix for path in tmp_path.iterdir()] in ([], [".jsonl"])
    assert slabwise.segment(SMALL_IMAGE, model, affine=np.eye(4)).shape == SMALL_IMAGE.shape[1:]


def score_in_child(result_queue):
    scores = slabwise.Scores(metrics="hd")
    scores.add(slabwise.segment(SMALL_IMAGE, np.negative, 8), SMALL_IMAGE < 0)
    result_queue.put(scores)


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize(
    "start_method", sorted({"fork", "spawn"} & {*multiprocessing.get_all_start_methods()})
)
def test_segment_runs_in_a_daemon_process_after_use_in_the_parent(start_method):
    context = multiprocessing.get_context(start_method)
    result_queue = context.Queue()
    score_in_child(result_queue)
    child = context.Process(target=score_in_child, args=(result_queue,), daemon=True)
    child.start()
    assert [result_queue.get(timeout=120).mean("hd") for _ in range(2)] == [0, 0]
    child.join()


def test_segment_and_scores_run_in_a_notebook():
    cell = """
import numpy as np, slabwise
scores = slabwise.Scores(["air", "all"])
scores.add(slabwise.segment(np.ones((1, 9, 9, 9)), abs, 4), np.ones((9, 9, 9)))
scores
"""
    notebook = nbformat.v4.new_notebook(cells=[nbformat.v4.new_code_cell(cell)])
    nbclient.NotebookClient(notebook, timeout=120).execute()
    assert "all       1  1.0000" in notebook.cells[0].outputs[-1].data["text/plain"]


def test_validation_loop_example_reports_equal_dice_for_monai_and_slabwise(repository_root):
    process = subprocess.run(
        [sys.executable, repository_root / "examples/validation_loop.py"],
        check=False,
        capture_output=True,
    )
    monai_dice, slabwise_dice = (float(line.split()[-1]) for line in process.stdout.splitlines())
    assert 0.5 < monai_dice < 1 and slabwise_dice == pytest.approx(monai_dice, abs=1e-4)
