//! Reads DICOM SEG files, in which each frame stores one segment at one position.

use dicom_dictionary_std::tags::*;

use super::{frames::FrameReader, geometry::DicomSlice};
use crate::{
    error::{Result, error},
    geometry::{Grid, LPS_SIGNS},
    image::voxel_buffer::{Scaling, corrupt_file_error},
    io::{
        ImageMetadata,
        chunks::ChunkReader,
        formats::{LazyImage, VoxelReader},
        segments::{Segment, SegmentPlane, SegmentTable},
    },
};

fn read_plane(slice: DicomSlice, size: [usize; 3], is_label_map: bool) -> Result<SegmentPlane> {
    let geometry_error = || {
        error!(
            Unsupported,
            "frame {} of the SEG has no position; convert the file to NIfTI",
            slice.frame_index + 1
        )
    };
    let ([x, y, normal], [dy, dx]) =
        slice.compute_axes().zip(slice.pixel_spacing()).ok_or_else(geometry_error)?;
    let dz = slice.get_length(SPACING_BETWEEN_SLICES).map_or(1.0, f64::abs);
    let steps = [(normal, dz), (y, dy), (x, dx)]
        .map(|(direction, length)| direction.map(|part| part * length));
    let grid = Grid::from_signed_axes(
        LPS_SIGNS,
        size,
        steps,
        slice.compute_position(None).ok_or_else(geometry_error)?,
    )?;
    let segment = slice.dicom.get_frame_u16(REFERENCED_SEGMENT_NUMBER, slice.frame_index);
    if segment.is_none() && !is_label_map {
        return Err(corrupt_file_error(format!(
            "frame {} of the SEG references no segment",
            slice.frame_index + 1
        )));
    }
    Ok(SegmentPlane { grid, segment: segment.filter(|_| !is_label_map) })
}

/// The voxels are the frames in stored order. The segment table gives the position of each frame.
pub fn open(file: FrameReader) -> Result<LazyImage> {
    let dicom = &file.dicom;
    let [depth, height, width] =
        [dicom.frame_count(), file.pixel_format.height, file.pixel_format.width];
    let is_label_map = dicom.get_text(SEGMENTATION_TYPE, 0) == "LABELMAP";
    let slices = (0..depth).map(|frame_index| DicomSlice { file_index: 0, frame_index, dicom });
    let planes = slices.map(|slice| read_plane(slice, [1, height, width], is_label_map));
    let segments = dicom.list_segments().filter(|(segment_number, _)| *segment_number > 0);
    let table = SegmentTable {
        covers_image: false,
        planes: planes.collect::<Result<_>>()?,
        segments: segments.map(|(value, name)| Segment { name, layer: 0, value }).collect(),
        has_plane_spacing: depth > 1
            && dicom.parse_numbers::<1>(SPACING_BETWEEN_SLICES, 0).is_some(),
    };
    let mut metadata = ImageMetadata::new_stack(&dicom.path, [depth, height, width], None)?;
    metadata.segments = Some(table);
    // A fractional SEG whose values are all 0 or its maximum is binary.
    let scaling = dicom
        .get_u16(MAXIMUM_FRACTIONAL_VALUE)
        .map(|maximum| Scaling { slope: 1.0 / maximum.max(1) as f64, intercept: 0.0 });
    let chunks = ChunkReader::new(
        file.sample_type,
        [1, depth, height, width],
        [1, 1, height, width],
        move |start, _| {
            let mut buffer = file.read_frame(start[1])?;
            buffer.scaling = scaling;
            Ok(buffer)
        },
    )?;
    Ok(LazyImage::new(metadata, VoxelReader::Chunked(chunks)))
}
