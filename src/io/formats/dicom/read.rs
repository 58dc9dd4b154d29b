//! Opens a DICOM image: a series of single-slice files, or one multi-frame file.

use std::{
    fs,
    path::{Path, PathBuf},
};

use rayon::prelude::*;

use super::{
    detect::is_fragment,
    elements::DicomHeader,
    frames::FrameReader,
    geometry::{self, DicomSlice},
    segmentation,
    series::group_into_series,
    series_list::DicomStack,
};
use crate::{
    error::{PathContext, Result, ensure, error},
    io::{
        ImageReaderKind,
        chunks::ChunkReader,
        color_conversion::ColorModel,
        formats::{
            FileFormat, FormatKind, FormatMetadata, ImagePath, LazyImage, ReadMode, VoxelReader,
        },
    },
    system::filesystem::is_hidden,
};

/// Returns the only stack in `directory`, or an error if there is not exactly one.
fn find_only_stack(directory: &Path) -> Result<DicomStack> {
    let mut paths: Vec<PathBuf> =
        fs::read_dir(directory)?.map(|entry| Ok(entry?.path())).collect::<Result<_>>()?;
    paths.retain(|path| !is_hidden(path));
    paths.sort();
    let is_dicom = |path: &PathBuf| {
        FileFormat::detect(path).is_some_and(|(format, _)| format.kind == FormatKind::Dicom)
    };
    let (files, mut fragments): (Vec<_>, Vec<_>) = paths.into_iter().partition(is_dicom);
    fragments.retain(|path| is_fragment(path));
    let mut stacks = group_into_series(&files, &fragments, false).stacks;
    for stack in stacks.iter().filter(|stack| stack.files.len() == 1) {
        read_frames(&stack.files[0])?;
    }
    ensure!(
        stacks.len() == 1,
        Invalid,
        "the directory contains {} DICOM images, but exactly one is expected; pass a file, or a \
         directory with one series",
        stacks.len()
    );
    Ok(stacks.remove(0))
}

fn read_frames(path: &Path) -> Result<FrameReader> {
    DicomHeader::read(path).and_then(FrameReader::new).with_path(path)
}

pub fn open(
    ImagePath { path, dicom_stack: stack }: &ImagePath,
    mode: ReadMode,
) -> Result<LazyImage> {
    let stack = match stack {
        Some(stack) => (**stack).clone(),
        None if path.is_dir() => find_only_stack(path)?,
        None => DicomStack { files: vec![path.clone()], ..DicomStack::default() },
    };
    let mut files: Vec<FrameReader> =
        stack.files.par_iter().map(|path| read_frames(path)).collect::<Result<_>>()?;
    if files[0].dicom.is_segmentation() && mode != ReadMode::Inspect {
        ensure!(
            mode.is_labels(),
            Invalid,
            "the file is a DICOM segmentation (SEG), not an image; pass the series that it \
             refers to"
        );
        return segmentation::open(files.remove(0));
    }
    if mode != ReadMode::Inspect {
        stack.check_complete()?;
    }
    for file in files.iter_mut().filter(|file| file.is_monochrome1()) {
        ensure!(
            mode.get_reader() != ImageReaderKind::Monai,
            Unsupported,
            "the image is MONOCHROME1, which MONAI may or may not invert, depending on its \
             installed readers; specify ITKReader in the bundle's LoadImaged, or convert the \
             image as it was converted for training"
        );
        file.inverts_values = mode.get_reader().uses_itk();
    }
    let pixel_format = files[0].pixel_format;
    let palette = files[0].read_palette()?;
    let get_frame_shape = |file: &FrameReader| {
        [file.pixel_format.samples_per_pixel, file.pixel_format.height, file.pixel_format.width]
    };
    if let Some(mismatched) =
        files.iter().find(|file| get_frame_shape(file) != get_frame_shape(&files[0]))
    {
        return Err(error!(
            Invalid,
            "the slice differs from the rest of its series in size or color format; remove the \
             file"
        )
        .with_path(&mismatched.dicom.path));
    }
    let mut slices = vec![];
    for (file_index, FrameReader { dicom, .. }) in files.iter().enumerate() {
        let frames = stack.frames.clone().unwrap_or_else(|| (0..dicom.frame_count()).collect());
        slices.extend(frames.into_iter().map(|frame_index| DicomSlice {
            file_index,
            frame_index,
            dicom,
        }));
    }
    let mut metadata = geometry::sort_slices_and_build_grid(
        path,
        &mut slices,
        [pixel_format.height, pixel_format.width],
    )?;
    metadata.sidecar_files = stack.files;
    metadata.format_metadata = FormatMetadata::Dicom;
    let order: Vec<[usize; 2]> =
        slices.iter().map(|slice| [slice.file_index, slice.frame_index]).collect();
    let [samples, height, width] = get_frame_shape(&files[0]);
    let is_2d = order.len() == 1 && !matches!(mode, ReadMode::ModelInput { rank: 3, .. });
    let default_color_model =
        if is_2d || samples == 3 { ColorModel::GrayOrRgb } else { ColorModel::Raw };
    let sample_type = files[0].sample_type;
    let shape = [samples, order.len(), height, width];
    let chunks =
        ChunkReader::new(sample_type, shape, [samples, 1, height, width], move |start, _| {
            let [file_index, frame_index] = order[start[1]];
            files[file_index].read_frame(frame_index).with_path(&files[file_index].dicom.path)
        })?;
    // The scratch size covers JPEG 2000, which is decoded as floats.
    let chunks = chunks.with_scratch_bytes(|bytes| 12 * bytes);
    let color_model = palette.map_or(default_color_model, ColorModel::Indexed);
    Ok(LazyImage { color_model, ..LazyImage::new(metadata, VoxelReader::Chunked(chunks)) })
}
