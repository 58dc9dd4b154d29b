//! The subcommands.

use std::path::PathBuf;

use clap::{Parser, Subcommand};

use super::{flags::Flags, nnunet::NnunetPredictArgs};
use crate::commands::{PredictOptions, ScoreOptions, ValidateOptions, console::ConsoleOptions};

/// Fast sliding-window inference for segmentation, in little memory.
#[derive(Parser)]
#[command(
    name = "slabwise",
    version,
    after_help = "Examples:
  slabwise predict scan.nii.gz -o labels.nii.gz -m ct-tissue
  slabwise validate scans --labels ground_truth -m unet.onnx -o scores
  slabwise help predict"
)]
pub struct Cli {
    #[command(subcommand)]
    pub command: CliCommand,
}

#[derive(Subcommand)]
pub enum CliCommand {
    /// Segment images and write their label maps
    #[command(after_help = "Examples:
  slabwise predict scans -o labels -m unet.onnx --window 96,96,96
  slabwise predict dicom_directory -o labels.seg.nrrd -m nnunet_model_directory
  slabwise predict scans -o labels -m unet.onnx --max-memory 4G --dry-run
  slabwise predict scans -o labels -m unet.onnx --shard 0/8

To resume an interrupted run, repeat the command.")]
    Predict(Flags<ConsoleOptions<PredictOptions>>),
    /// Segment images and score them against their ground truth, in one pass
    #[command(
        after_help = "Example:\n  slabwise validate scans --labels ground_truth -m unet.onnx -o scores"
    )]
    Validate(Flags<ConsoleOptions<ValidateOptions>>),
    /// Score existing label maps against their ground truth
    #[command(
        after_help = "Example:\n  slabwise score labels ground_truth -o scores --metrics dice,hd95,nsd --nsd-tolerance 2"
    )]
    Score(Flags<ConsoleOptions<ScoreOptions>>),
    /// Segment images with the flags and file layout of nnUNetv2_predict
    #[command(
        after_help = "Example:\n  slabwise nnunet-predict -i imagesTs -o labels -d 501 -c 3d_fullres -f 0 1"
    )]
    NnunetPredict(Box<NnunetPredictArgs>),
    /// Describe a model or an image, or print stored scores
    #[command(after_help = "Example:\n  slabwise inspect unet.onnx")]
    Inspect {
        /// An image, a directory of images, a model, or a scores.json file
        path: PathBuf,
    },
    /// List the cases of a run that have failed, are outdated or have not started
    #[command(after_help = "Example:\n  slabwise status labels")]
    Status {
        /// The output directory of predict or validate
        #[arg(value_name = "OUT")]
        output: PathBuf,
    },
    /// Print a shell completion script
    #[command(after_help = "Example:\n  source <(slabwise completions bash)")]
    Completions { shell: clap_complete::Shell },
    /// List the devices, and test each backend against the reference implementation
    Doctor {
        /// Also time three full-size networks on each device, and compare each GPU's logits with the CPU's
        #[arg(long)]
        benchmark: bool,
    },
}

#[test]
fn the_generated_flags_are_consistent() {
    <Cli as clap::CommandFactory>::command().debug_assert();
}
