//! An image that is read from a file, and its header.

use std::path::Path;

use super::{
    background_decoder::BackgroundDecoder,
    chunks::{ChunkReader, DEFAULT_CACHE_BYTES, ReadMemory},
    color_conversion::{ColorModel, convert_channels, convert_channels_with_alpha},
    formats::{self, FormatMetadata, ImagePath, LazyImage, ReadMode, VoxelReader},
    label_image::{LabelImage, LabelReadOptions},
    metadata::ImageMetadata,
    output_image::OutputImage,
};
use crate::{
    error::{PathContext, Result, ensure, error},
    geometry::AxisOrder,
    image::{
        ClassSets, ConcatSource, LabelMap, MappedSource, NodataSource, PermutedSource, RowSource,
        SampleType, Source,
    },
};

/// A volume or a 2D image, from a file in any format of `docs/files.md` or from a DICOM series.
///
/// As a [`Source`], its axes are in the file's order, slowest first: (z, y, x) for a volume, and
/// (1, rows, columns) for a 2D image. A large image is read on demand, one region at a time, if
/// its format allows that.
pub struct Image {
    pub(crate) metadata: ImageMetadata,
    voxels: Box<dyn Source + Send>,
    /// The sample type in the file.
    pub(crate) sample_type: SampleType,
}

impl Image {
    /// Opens an image with the channels that its file has. `path` may be a directory that contains
    /// one DICOM series.
    pub fn open(path: impl AsRef<Path>) -> Result<Image> {
        Image::read(&ImagePath::from(path.as_ref()), ReadMode::Inspect, DEFAULT_CACHE_BYTES)
    }

    /// Opens an image with the channels that `mode` requires: for a model, an opaque alpha channel
    /// is dropped, and a gray image gets one or three channels. If the image can be read by region,
    /// at most `cache_bytes` of it are kept in memory.
    pub(crate) fn read(input: &ImagePath, mode: ReadMode, cache_bytes: usize) -> Result<Image> {
        Image::read_completely(|decoders| Image::start_reading(input, mode, cache_bytes, decoders))
    }

    /// Calls `start`, and waits for the decoders that it adds.
    pub(crate) fn read_completely(
        start: impl FnOnce(&mut Vec<BackgroundDecoder>) -> Result<Image>,
    ) -> Result<Image> {
        let mut decoders = vec![];
        let image = start(&mut decoders)?;
        decoders.into_iter().try_for_each(BackgroundDecoder::wait).map(|()| image)
    }

    /// Like [`Image::read`], but a large compressed volume is decoded in the background. The caller
    /// must wait for `decoders` before it trusts a result, and before it drops the image.
    pub(crate) fn start_reading(
        input: &ImagePath,
        mode: ReadMode,
        cache_bytes: usize,
        decoders: &mut Vec<BackgroundDecoder>,
    ) -> Result<Image> {
        let read = |LazyImage {
                        mut metadata,
                        voxels,
                        color_model,
                        display_order,
                        validity_mask: mask,
                    }| {
            let ConvertedChannels { chunks, has_alpha } =
                convert_channels_for_mode(voxels.into_chunk_reader()?, color_model, mode);
            let sample_type = chunks.sample_type;
            let mut voxels = chunks.into_streaming_source(&input.path, cache_bytes, decoders)?;
            let is_float = sample_type.kind() == 'f';
            // ITK's NIfTI reader replaces NaN and infinity with 0.
            if mode.get_reader().uses_itk()
                && is_float
                && matches!(metadata.format_metadata, FormatMetadata::Nifti(_))
            {
                voxels =
                    Box::new(MappedSource(
                        voxels,
                        |_, value: f32| if value.is_finite() { value } else { 0.0 },
                    ));
            } else if mode.marks_nodata() {
                let value = metadata.nodata.map(|value| value as f32);
                let mask =
                    mask.map(|mask| mask.into_source(&input.path, cache_bytes)).transpose()?;
                let is_marked = has_alpha || value.is_some() || mask.is_some();
                metadata.may_have_nodata = is_float || is_marked;
                if is_marked {
                    voxels = Box::new(NodataSource { source: voxels, has_alpha, value, mask });
                }
            }
            if display_order != AxisOrder::IDENTITY {
                voxels = Box::new(PermutedSource(voxels, display_order));
            }
            Ok(Image { metadata, voxels, sample_type })
        };
        formats::open(input, mode).and_then(read).with_path(&input.path)
    }

    /// Appends the channels of `other`. Both images must have the same grid or, if
    /// `ignores_position`, the same size, spacing and axis order.
    pub(crate) fn concat_channels(
        mut self,
        mut other: Image,
        ignores_position: bool,
    ) -> Result<Image> {
        let is_same_grid = match self.metadata.grid().zip(other.metadata.grid()) {
            Some((grid, other_grid)) if ignores_position => grid.has_same_layout(other_grid),
            _ => other.metadata.find_matching_order(&self.metadata) == Some(AxisOrder::IDENTITY),
        };
        if !is_same_grid {
            return Err(other.metadata.grid_mismatch_error(&self.metadata, "channel"));
        }
        self.metadata.may_have_nodata |= other.metadata.may_have_nodata;
        self.metadata.sidecar_files.push(other.metadata.path);
        self.metadata.sidecar_files.append(&mut other.metadata.sidecar_files);
        Ok(Image { voxels: Box::new(ConcatSource(self.voxels, other.voxels)), ..self })
    }

    /// Appends `labels`, which have the size of this image, as one more channel.
    pub(crate) fn with_label_channel(self, labels: LabelMap) -> Image {
        Image { voxels: Box::new(ConcatSource(self.voxels, labels.into_source())), ..self }
    }

    /// Returns the voxel size along each axis, slowest first, as [`Scores::add`](crate::Scores::add)
    /// expects it: in millimeters for a volume, and `[1, 1]` for a 2D image.
    pub fn spacing(&self) -> Vec<f64> {
        self.metadata.spacing_mm().unwrap_or([1.0; 3])[usize::from(self.metadata.is_2d())..].into()
    }

    /// Reads a label map of this image, such as its ground truth.
    ///
    /// The file of a volume's labels may store the same grid in another axis order; the result has
    /// the axis order of this image. A label map on a different grid is an error.
    pub fn read_labels(&self, path: impl AsRef<Path>) -> Result<LabelMap> {
        let path = path.as_ref();
        let label_image = LabelImage::read(
            path,
            &LabelReadOptions { reference: Some(&self.metadata), ..LabelReadOptions::default() },
        )?;
        if label_image.values.class_sets.as_ref().is_some_and(ClassSets::has_overlap) {
            let cause = error!(
                Unsupported,
                "the file has overlapping classes, which a label map cannot represent; score it \
                 with the score command"
            );
            return Err(cause.with_path(path));
        }
        label_image
            .find_axis_order(&self.metadata)
            .map(|order| label_image.labels.reorder_axes(order))
    }

    /// Writes `labels` with the geometry of this image, in the format of the extension of `path`.
    ///
    /// The write is atomic. It replaces an existing file at `path`, unless that is this image.
    pub fn write_labels(&self, labels: &LabelMap, path: impl AsRef<Path>) -> Result<()> {
        let write = |path| {
            ensure!(
                labels.size() == self.size(),
                Invalid,
                "the labels have size {:?}, but the image has size {:?}",
                labels.size(),
                self.size()
            );
            self.metadata.write_output(&*labels.to_contiguous(), &[], path)
        };
        write(path.as_ref()).with_path(path.as_ref())
    }

    /// Splits the image, so that its voxels can be dropped before its metadata.
    pub(crate) fn into_parts(self) -> (ImageMetadata, Box<dyn Source + Send>) {
        (self.metadata, self.voxels)
    }
}

const COLOR_INPUT_MESSAGE: &str =
    "the image is in color: it has 3 channels, but the model expects 1; save it as grayscale";

struct ConvertedChannels {
    chunks: ChunkReader,
    /// Whether `chunks` has an additional last channel, alpha, which marks nodata.
    has_alpha: bool,
}

/// Converts an image to the channel count that `mode` requires.
fn convert_channels_for_mode(
    chunks: ChunkReader,
    color_model: ColorModel,
    mode: ReadMode,
) -> ConvertedChannels {
    let channel_count = chunks.shape[0];
    let expected = mode.get_channel_count();
    let has_alpha = mode.marks_nodata()
        && matches!(color_model, ColorModel::GrayOrRgb)
        && channel_count.is_multiple_of(2)
        && expected != Some(channel_count);
    let chunks = match has_alpha {
        true => convert_channels_with_alpha(chunks, expected, COLOR_INPUT_MESSAGE),
        false => convert_channels(chunks, color_model, expected, COLOR_INPUT_MESSAGE),
    };
    ConvertedChannels { chunks, has_alpha }
}

/// The properties of an image that are available without decoding its voxels.
pub(crate) struct ImageHeader {
    pub metadata: ImageMetadata,
    pub channels: usize,
    /// The memory for reading the voxels. For a label map, this excludes the resulting labels.
    pub read_memory: ReadMemory,
    /// The memory for reading the image's separate nodata mask, if it has one.
    pub mask_read_memory: Option<ReadMemory>,
}

impl ImageHeader {
    pub fn read(input: &ImagePath, mode: ReadMode) -> Result<ImageHeader> {
        let read = |LazyImage { metadata, voxels, color_model, validity_mask: mask, .. }| {
            let is_streamed = mode.is_labels()
                && matches!(&voxels, VoxelReader::Raw(raw) if raw.is_contiguous_single_channel());
            let ConvertedChannels { chunks, has_alpha } =
                convert_channels_for_mode(voxels.into_chunk_reader()?, color_model, mode);
            let read_memory =
                if is_streamed { ReadMemory::default() } else { chunks.estimate_memory() };
            let mask_read_memory = mask.map(|mask| mask.estimate_memory());
            Ok(ImageHeader {
                metadata,
                channels: chunks.shape[0] - usize::from(has_alpha),
                read_memory,
                mask_read_memory,
            })
        };
        formats::open(input, mode).and_then(read).with_path(&input.path)
    }
}

impl ImageMetadata {
    /// Fails if the labels of this image cannot be written to `path`. Call it before inference.
    pub fn check_output(&self, path: &Path) -> Result<()> {
        formats::check_output_path(self, path).map(drop).with_path(path)
    }

    /// Writes labels or probabilities with the geometry of this image.
    pub fn write_output(
        &self,
        content: &dyn RowSource,
        class_names: &[String],
        path: &Path,
    ) -> Result<()> {
        formats::write(
            OutputImage { metadata: self, content, class_names, is_for_nnunet: false },
            path,
        )
        .with_path(path)
    }

    /// Like [`ImageMetadata::write_output`], in the format variant that nnU-Net's readers expect.
    pub fn write_for_nnunet(
        &self,
        content: &dyn RowSource,
        class_names: &[String],
        path: &Path,
    ) -> Result<()> {
        formats::write(
            OutputImage { metadata: self, content, class_names, is_for_nnunet: true },
            path,
        )
        .with_path(path)
    }
}

impl Source for Image {
    fn channels(&self) -> usize {
        self.voxels.channels()
    }

    fn size(&self) -> [usize; 3] {
        self.voxels.size()
    }

    fn read(&self, start: [usize; 3], region: ndarray::ArrayViewMut4<'_, f32>) -> Result<()> {
        self.voxels.read(start, region)
    }
}
