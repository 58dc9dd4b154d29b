//! Reads the flat voxel arrays of NIfTI, NRRD, MetaImage and NumPy files.

use std::{
    fs::File,
    io::{self, BufRead, BufReader, Read, Seek, SeekFrom},
    path::PathBuf,
};

use half::f16;
use num_traits::AsPrimitive;
use positioned_io::Cursor;

use super::compression::CompressionKind;
use crate::{
    error::{PathContext, Result, ensure, error},
    image::{
        LabelMap, LabelMapBuilder, LabelRules, SampleType, checked_value_count, rows_per_band,
        sample_type::with_types,
        voxel_buffer::{
            INTERLEAVED, PLANAR, Scaling, Shape, StorageOrder, VoxelBuffer, apply_scaling,
            corrupt_file_error, for_each_sample_batch,
        },
    },
    io::chunks::{ChunkReader, SliceStream},
};

/// The maximum number of decompressed bytes before the first voxel of a compressed stream.
const MAX_SKIPPED_BYTES: u64 = 1 << 28;

/// A smaller volume is decoded too quickly to be worth a thread.
const MIN_STREAMED_BYTES: u64 = 1 << 24;

/// The location and encoding of a flat voxel array in a file.
#[derive(Clone)]
pub struct RawVoxelData {
    pub path: PathBuf,
    /// The byte offset in the file at which the possibly compressed stream starts.
    pub stream_offset: u64,
    pub compression: CompressionKind,
    /// Whether the values are stored as whitespace-separated text.
    pub is_text: bool,
    /// The decompressed bytes before the first voxel, or `None` if the voxels end the stream.
    pub skip_bytes: Option<u64>,
    /// Whether a compressed stream may continue after the last voxel.
    pub allows_trailing_bytes: bool,
    pub sample_type: SampleType,
    pub big_endian: bool,
    pub shape: Shape,
    pub layout: StorageOrder,
    /// The slope and the intercept, or `None` if the stored values need no scaling.
    pub scaling: Option<Scaling>,
}

impl RawVoxelData {
    /// Describes uncompressed, little-endian, planar data.
    pub fn new(
        path: impl Into<PathBuf>,
        stream_offset: u64,
        sample_type: SampleType,
        shape: Shape,
    ) -> RawVoxelData {
        RawVoxelData {
            path: path.into(),
            stream_offset,
            compression: CompressionKind::Uncompressed,
            is_text: false,
            skip_bytes: Some(0),
            allows_trailing_bytes: false,
            sample_type,
            big_endian: false,
            shape,
            layout: PLANAR,
            scaling: None,
        }
    }

    fn value_count(&self) -> usize {
        self.shape.iter().product()
    }

    fn byte_count(&self) -> u64 {
        (self.value_count() * self.sample_type.byte_size()) as u64
    }

    /// Rejects a header that declares more data than the file can contain.
    pub fn check_file_size(&self) -> Result<()> {
        let [channels, size @ ..] = self.shape;
        let value_count = checked_value_count(channels, size)?;
        let skip_bytes = self.skip_bytes.unwrap_or(0);
        ensure!(
            value_count > 0,
            CorruptFile,
            "the header has no valid size: it declares 0 voxels; save the image again"
        );
        let stored_bytes =
            self.path.metadata().with_path(&self.path)?.len().saturating_sub(self.stream_offset);
        let max_bytes =
            stored_bytes.saturating_mul(self.compression.max_ratio()).saturating_sub(skip_bytes);
        if max_bytes < if self.is_text { value_count as u64 } else { self.byte_count() } {
            let cause = error!(
                CorruptFile,
                "the file is truncated: it is too small for the {value_count} voxels that its \
                 header declares; copy or save it again"
            );
            return Err(cause.with_path(&self.path));
        }
        ensure!(
            self.compression == CompressionKind::Uncompressed || skip_bytes <= MAX_SKIPPED_BYTES,
            LimitExceeded,
            "the offset of the first voxel, {skip_bytes} bytes, exceeds the limit of \
             {MAX_SKIPPED_BYTES} bytes; save the image again"
        );
        Ok(())
    }

    fn open_decompressed(&self) -> Result<Box<dyn Read>> {
        let mut file = BufReader::with_capacity(1 << 18, File::open(&self.path)?);
        file.seek(SeekFrom::Start(self.stream_offset))?;
        Ok(self.compression.create_decoder(file)?)
    }

    /// Returns the number of decompressed bytes before the first voxel.
    fn compute_skip_bytes(&self) -> Result<u64> {
        if let Some(skip_bytes) = self.skip_bytes {
            return Ok(skip_bytes);
        }
        if self.compression == CompressionKind::Uncompressed {
            return Ok(self
                .path
                .metadata()?
                .len()
                .saturating_sub(self.stream_offset + self.byte_count()));
        }
        let total_bytes = io::copy(
            &mut self.open_decompressed()?.take(self.byte_count() + MAX_SKIPPED_BYTES),
            &mut io::sink(),
        );
        Ok(total_bytes.map_err(corrupt_file_error)?.saturating_sub(self.byte_count()))
    }

    /// Calls `read` with a stream positioned at the first voxel.
    fn with_stream<T>(&self, read: impl FnOnce(&mut dyn Read) -> Result<T>) -> Result<T> {
        let mut stream = self.open_decompressed()?;
        io::copy(&mut stream.by_ref().take(self.compute_skip_bytes()?), &mut io::sink())
            .map_err(corrupt_file_error)?;
        if self.is_text {
            return read(&mut &self.parse_text(stream)?[..]);
        }
        let result = read(&mut stream)?;
        // Read past the last voxel, because a decoder verifies the checksum at the end of the
        // stream.
        let trailing_bytes =
            io::copy(&mut stream.take(1), &mut io::sink()).map_err(corrupt_file_error)?;
        ensure!(
            trailing_bytes == 0
                || self.allows_trailing_bytes
                || self.compression == CompressionKind::Uncompressed,
            CorruptFile,
            "the file contains more voxels than its header declares; correct the header, or save \
             the image again"
        );
        Ok(result)
    }

    fn parse_text(&self, text: impl Read) -> Result<Vec<u8>> {
        let mut bytes = vec![];
        for line in BufReader::new(text).lines() {
            for token in line
                .map_err(corrupt_file_error)?
                .split([' ', '\t', '\r', ','])
                .filter(|token| !token.is_empty())
            {
                bytes.extend(self.sample_type.encode(token.parse().map_err(corrupt_file_error)?));
            }
        }
        Ok(bytes)
    }

    /// Whether the storage order equals `layout` when axes of size 1 are ignored.
    fn has_layout(&self, layout: StorageOrder) -> bool {
        let non_singleton_axes =
            |layout: StorageOrder| layout.into_iter().filter(|&axis| self.shape[axis] > 1);
        non_singleton_axes(self.layout).eq(non_singleton_axes(layout))
    }

    pub fn is_contiguous_single_channel(&self) -> bool {
        self.shape[0] == 1 && self.has_layout(PLANAR)
    }

    /// Returns a stream if the data is a large binary volume of one channel, stored slice by slice.
    fn create_slice_stream(&self) -> Option<SliceStream> {
        let [_, total_depth, height, width] = self.shape;
        let depth = rows_per_band(height * width * self.sample_type.byte_size());
        let is_suitable = self.is_contiguous_single_channel()
            && !self.is_text
            && depth < total_depth
            && self.byte_count() >= MIN_STREAMED_BYTES;
        let data = is_suitable.then(|| self.clone())?;
        let decode = move |emit: &mut dyn FnMut(VoxelBuffer) -> Result<()>| {
            let read_chunks = |stream: &mut dyn Read| {
                (0..total_depth).step_by(depth).try_for_each(|z| {
                    let shape = [1, depth.min(total_depth - z), height, width];
                    let chunk = VoxelBuffer::read_from(
                        stream,
                        data.sample_type,
                        data.big_endian,
                        shape,
                        PLANAR,
                    )?;
                    emit(VoxelBuffer { scaling: data.scaling, ..chunk })
                })
            };
            data.with_stream(read_chunks).with_path(&data.path)
        };
        Some(SliceStream { depth, decode: Box::new(decode) })
    }

    /// Reads in bands of rows if the data is uncompressed binary with contiguous rows, and
    /// otherwise as a single chunk.
    pub fn into_chunk_reader(self) -> Result<ChunkReader> {
        let RawVoxelData {
            sample_type,
            shape: shape @ [channels, depth, height, width],
            scaling,
            ..
        } = self;
        let big_endian = self.big_endian && !self.is_text;
        let layout = [PLANAR, INTERLEAVED].into_iter().find(|layout| self.has_layout(*layout));
        let Some(layout) =
            layout.filter(|_| self.compression == CompressionKind::Uncompressed && !self.is_text)
        else {
            let scratch_bytes =
                if self.is_text { 2 * self.byte_count() as usize } else { 0 } + (4 << 20);
            let stream = self.create_slice_stream();
            let reader = ChunkReader::from_single_chunk(sample_type, shape, move || {
                let buffer = self.with_stream(|stream| {
                    VoxelBuffer::read_from(stream, sample_type, big_endian, shape, self.layout)
                });
                Ok(VoxelBuffer { scaling, ..buffer.with_path(&self.path)? })
            });
            return reader
                .map(|reader| reader.with_scratch_bytes(|_| scratch_bytes).with_stream(stream));
        };
        let samples = if layout == PLANAR { 1 } else { channels };
        let row_bytes = samples * width * sample_type.byte_size();
        let data_offset = self.stream_offset + self.compute_skip_bytes()?;
        let file = File::open(&self.path).with_path(&self.path)?;
        ChunkReader::new(
            sample_type,
            shape,
            [samples, 1, rows_per_band(row_bytes), width],
            move |start, shape| {
                let row = (start[0] * depth + start[1]) * height + start[2];
                let mut band = Cursor::new_pos(&file, data_offset + (row * row_bytes) as u64);
                Ok(VoxelBuffer {
                    scaling,
                    ..VoxelBuffer::read_from(&mut band, sample_type, big_endian, shape, layout)?
                })
            },
        )
    }

    /// Streams the values into a label map, without allocating an array of the stored type.
    pub fn into_labels(self, rules: LabelRules) -> Result<LabelMap> {
        let [_, size @ ..] = self.shape;
        let len = self.value_count();
        let big_endian = self.big_endian && !self.is_text;
        let mut labels = LabelMapBuilder::new(size, rules)?;
        self.with_stream(|stream| match (self.sample_type, self.scaling) {
            (SampleType::U8, None) => for_each_sample_batch(stream, len, big_endian, |batch| {
                labels.extend_with_bytes(batch);
                Ok(())
            }),
            (sample_type, scaling) => {
                with_types!(sample_type, Stored, InMemory => for_each_sample_batch(stream, len, big_endian, |batch: &[Stored]| {
                    let values = batch.iter().map(|value| AsPrimitive::<f32>::as_(*value));
                    match scaling {
                        Some(scaling) => labels.extend(values.map(|value| apply_scaling(value, scaling))),
                        None => labels.extend(values),
                    }
                }))
            }
        })?;
        Ok(labels.into_map(size))
    }
}
