"""Generates nnU-Net 2.9 models and reference outputs: python tests/data/make_nnunet_2_9.py

Requires nnunetv2 2.9. The plans, weights and images come from the output of make_nnunet.py.
"""

import json
import os
import shutil
import tempfile
from pathlib import Path

import torch
import yaml
from make_nnunet import DATA_DIRECTORY, write_determined_postprocessing
from nnunetv2.hub.package import package
from nnunetv2.inference.predict_from_raw_data import nnUNetPredictor
from nnunetv2.utilities.checkpoints import save_checkpoint_file

SOURCE_DIRECTORY = DATA_DIRECTORY / "nnunet"
OUTPUT_DIRECTORY = DATA_DIRECTORY / "nnunet-2.9"
VARIANT = "Dataset007_Test/nnUNetTrainer__nnUNetPlans__own"


HUB_METADATA = {
    "dataset.yaml": {
        "description": "Generated noise.",
        "source": {"name": "Generated noise", "url": "https://example.org"},
        "license": "CC0-1.0",
        "data_changes": "None.",
        "imaging_modality": {"0": "CT"},
    },
    "hub.yaml": {"weights_license": "CC0-1.0"},
}


def convert_model(name, directory, trainer, folds):
    """Copies the model `name` as safetensors. `folds` maps each new fold to its source fold."""
    directory.mkdir(parents=True)
    for file_name in ("dataset.json", "plans.json"):
        shutil.copy(SOURCE_DIRECTORY / name / file_name, directory)
    for fold, source_fold in folds.items():
        path = SOURCE_DIRECTORY / name / f"fold_{source_fold}/checkpoint_final.pth"
        checkpoint = torch.load(path, weights_only=False) | {"trainer_name": trainer}
        (directory / f"fold_{fold}").mkdir()
        save_checkpoint_file(
            checkpoint, str(directory / f"fold_{fold}/checkpoint_final.safetensors")
        )


def write_expected(name, directory, images, folds=None, use_mirroring=True):
    predictor = nnUNetPredictor(
        use_mirroring=use_mirroring, device=torch.device("cpu"), allow_tqdm=False
    )
    predictor.initialize_from_trained_model_folder(str(directory), folds)
    with tempfile.TemporaryDirectory() as output_directory:
        predictor.predict_from_files_sequential(
            str(SOURCE_DIRECTORY / images / "images"), output_directory
        )
        shutil.copy(
            Path(output_directory, "case.nii.gz"), OUTPUT_DIRECTORY / f"expected/{name}.nii.gz"
        )


def write_hub_model(results):
    os.environ["nnUNet_results"] = str(results)
    convert_model("plain", results / VARIANT, "nnUNetTrainer", {"all": 1})
    plans = json.loads((results / VARIANT / "plans.json").read_text())
    plans["experiment_planner_used"] = "ExperimentPlanner"
    plans["configurations"]["base"]["batch_size"] = 2
    (results / VARIANT / "plans.json").write_text(json.dumps(plans))
    (results / VARIANT / "dataset_fingerprint.json").write_text("{}")
    with tempfile.TemporaryDirectory() as output_directory:
        options = {"device": torch.device("cpu"), "fold_all_only": True}
        # The first call only writes metadata templates, which the model's author must complete.
        package("Dataset007_Test", output_directory, **options)
        for name, metadata in HUB_METADATA.items():
            path = Path(output_directory, name)
            path.write_text(yaml.safe_dump(yaml.safe_load(path.read_text()) | metadata))
        assert package("Dataset007_Test", output_directory, **options)
        shutil.copytree(
            output_directory,
            OUTPUT_DIRECTORY / "hub",
            ignore=shutil.ignore_patterns("*.md", "*.yaml", "*.png", "LICENSE*"),
        )
    # The defaults of nnUNetv2_hub are fold_all and no mirroring.
    write_expected("hub", OUTPUT_DIRECTORY / "hub" / VARIANT, "plain", ["all"], use_mirroring=False)


if __name__ == "__main__":
    shutil.rmtree(OUTPUT_DIRECTORY, ignore_errors=True)
    (OUTPUT_DIRECTORY / "expected").mkdir(parents=True)
    convert_model("plain", OUTPUT_DIRECTORY / "plain", "nnUNetTrainer", {0: 0, 1: 1})
    convert_model("residual", OUTPUT_DIRECTORY / "residual", "nnUNetTrainer_SV", {0: 0})
    for name in ("plain", "residual"):
        write_expected(name, OUTPUT_DIRECTORY / name, name)
    write_determined_postprocessing(
        OUTPUT_DIRECTORY / "plain",
        OUTPUT_DIRECTORY / "expected/plain.nii.gz",
        "postprocessing.json",
    )
    with tempfile.TemporaryDirectory() as directory:
        write_hub_model(Path(directory))
