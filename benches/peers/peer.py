"""Runs one job with MONAI or nnU-Net: python benches/peers/peer.py JOB ENGINE DIRECTORY

ENGINE is `torch` for PyTorch, or `f32` or `bf16` for OpenVINO.
"""

import sys
from collections.abc import Callable
from pathlib import Path

import networks
import numpy as np
import scans
import torch
from jobs import NNUNET_JOBS
from monai.data import MetaTensor
from monai.inferers import sliding_window_inference
from monai.metrics import DiceMetric
from monai.transforms import LoadImage, Spacing
from PIL import Image
from torch import Tensor


def load_openvino(path: Path, precision: str) -> Callable[[Tensor], Tensor]:
    import openvino  # Imported lazily to keep it out of the PyTorch timings.

    options = {"INFERENCE_PRECISION_HINT": precision, "PERFORMANCE_HINT": "LATENCY"}
    model = openvino.compile_model(path, "CPU", options)
    return lambda window: torch.from_numpy(model(window.numpy(), share_outputs=True)[0])


def infer_logits(image: Tensor, name: str, engine: str, directory: Path) -> Tensor:
    """Returns the blended logits of `image`.

    The batch size is 4 for PyTorch, as in MONAI's tutorials, and 1 for the ONNX files.
    """
    is_torch = engine == "torch"
    network = (
        networks.build_network(name)
        if is_torch
        else load_openvino(directory / f"{name}.onnx", engine)
    )
    window, batch_size = networks.NETWORKS[name][1][1:], 4 if is_torch else 1
    with torch.inference_mode():
        logits = sliding_window_inference(
            image[None], window, batch_size, network, 0.25, "gaussian"
        )
    assert isinstance(logits, Tensor)
    return logits


def segment(image: Tensor, name: str, engine: str, directory: Path) -> Tensor:
    return infer_logits(image, name, engine, directory).argmax(1, keepdim=True).to(torch.uint8)


def run_validate_job(engine: str, directory: Path) -> None:
    """Scores label maps instead of one-hot arrays, which is MONAI's low-memory mode."""

    def load_image(name: str) -> Tensor:
        return torch.from_numpy(np.asarray(LoadImage(ensure_channel_first=True)(directory / name)))

    labels = segment(load_image("ct.nii.gz").clamp(-175, 250) / 250, "unet", engine, directory)
    metric = DiceMetric(include_background=False, num_classes=14)
    dice = metric(labels, load_image("truth.nii.gz")[None].to(torch.uint8))
    np.savetxt(directory / f"dice-{engine}.txt", np.asarray(dice)[0])


def run_small_job(engine: str, directory: Path) -> None:
    spacing = Spacing((2, 2, 2))
    image = spacing(
        LoadImage(ensure_channel_first=True)(scans.SAMPLES_DIRECTORY / "phantom.nii.gz")
    )
    logits = infer_logits(image.as_tensor().clamp(-175, 250) / 250, "unet", engine, directory)[0]
    labels = spacing.inverse(MetaTensor(logits).copy_meta_from(image)).argmax(0)
    scans.write_nifti(directory / f"small-{engine}.nii.gz", np.asarray(labels, np.uint8))


def run_photo_job(engine: str, directory: Path) -> None:
    image = torch.tensor(np.asarray(Image.open(directory / "photo.jpg"))).permute(2, 0, 1) / 255
    labels = segment(image, "nnunet-2d", engine, directory)
    Image.fromarray(labels[0, 0].numpy()).save(directory / f"photo-{engine}.png")


def run_page_job(engine: str, directory: Path) -> None:
    image = (
        torch.tensor(np.asarray(Image.open(directory / "page.png"))).expand(3, -1, -1) / 127.5 - 1
    )
    text = infer_logits(image, "text-detector", engine, directory)[0, 0] > 0.3
    Image.fromarray(text.to(torch.uint8).numpy()).save(directory / f"page-{engine}.png")


class OpenVinoFolds(torch.nn.Module):
    """Replaces nnU-Net's network. nnU-Net selects each fold by calling `load_state_dict`."""

    def load_state_dict(self, fold: Callable[[Tensor], Tensor]) -> None:  # type: ignore[override]
        self.fold = fold

    def forward(self, window: Tensor) -> Tensor:
        # nnU-Net accumulates into the result, and OpenVINO reuses its output buffer.
        return self.fold(window.contiguous()).clone()


def run_nnunet_job(job: str, engine: str, directory: Path) -> None:
    """Predicts in one process; by default nnU-Net would copy the logits to a second process.

    With OpenVINO, it also uses nnU-Net's faster, linear resampler.
    """
    from nnunetv2.inference.predict_from_raw_data import nnUNetPredictor

    model, scan = (directory / name for name in NNUNET_JOBS[job])
    predictor = nnUNetPredictor(
        use_mirroring=job == "ensemble", device=torch.device("cpu"), allow_tqdm=False
    )
    predictor.initialize_from_trained_model_folder(str(model), None)
    if engine != "torch":
        folds = sorted(model.glob("fold_*/network.onnx"))
        predictor.network = OpenVinoFolds()
        predictor.list_of_parameters = [load_openvino(fold, engine) for fold in folds]
        configuration = predictor.configuration_manager.configuration
        for kind in ("data", "seg", "probabilities"):
            configuration[f"resampling_fn_{kind}"] = "resample_torch_fornnunet"
            configuration[f"resampling_fn_{kind}_kwargs"] = {"is_seg": kind == "seg"}
    predictor.predict_from_files_sequential([[str(scan)]], [str(directory / f"{job}-{engine}")])


if __name__ == "__main__":
    job, engine, directory = sys.argv[1], sys.argv[2], Path(sys.argv[3])
    if job in NNUNET_JOBS:
        run_nnunet_job(job, engine, directory)
    else:
        {
            "validate": run_validate_job,
            "small": run_small_job,
            "photo": run_photo_job,
            "page": run_page_job,
        }[job](engine, directory)
