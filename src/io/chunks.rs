//! Reads the voxels of a file as a grid of chunks that can be decoded independently.
//!
//! An image that fits in the cache is decoded at once, in parallel. The chunks of a larger image
//! are decoded on demand.

use std::{
    array,
    collections::VecDeque,
    path::{Path, PathBuf},
    sync::{Arc, Mutex},
};

use ndarray::{ArrayViewMut4, s};
use rayon::prelude::*;

use super::background_decoder::{BackgroundDecoder, DecodeStreamFn, StreamedChunks};
use crate::{
    error::{PathContext, Result, ensure, join_display},
    geometry::checked_product,
    image::{
        MAX_IN_MEMORY_VALUES, SampleType, Source, checked_value_count,
        voxel_buffer::{Shape, TypedArray, VoxelBuffer, with_values},
    },
    system::thread_pool::{check_cancelled, io_thread_count, lock_ignoring_poison},
};

/// The default size of the chunk cache of an image that can be read by region.
pub const DEFAULT_CACHE_BYTES: usize = 512 << 20;
const MAX_CHUNK_COUNT: usize = 1 << 24;
/// The maximum number of values in a chunk, unless it is the only chunk.
const MAX_CHUNK_VALUES: usize = 1 << 31;

/// Decodes a chunk, given its start and the shape of its part inside the image. The returned
/// buffer may be larger than that shape.
///
/// It must not wait for other tasks of the thread pool, which could be waiting for this chunk.
type DecodeFn = Box<dyn Fn(Shape, Shape) -> Result<VoxelBuffer> + Send + Sync>;

pub struct ChunkReader {
    pub sample_type: SampleType,
    pub shape: Shape,
    chunk_shape: Shape,
    decode: DecodeFn,
    /// The memory that decoding one chunk needs in addition to the decoded chunk.
    scratch_bytes: usize,
    /// An alternative to decoding a single chunk at once.
    stream: Option<SliceStream>,
}

/// Decodes an image in order, in chunks of `depth` slices.
pub struct SliceStream {
    pub depth: usize,
    pub decode: DecodeStreamFn,
}

/// The sizes, in bytes, that determine how much memory reading an image needs.
#[derive(Clone, Copy, Default)]
pub struct ReadMemory {
    image_bytes: usize,
    chunk_bytes: usize,
    /// The scratch memory of all chunks that are decoded concurrently.
    scratch_bytes: usize,
}

/// The memory that reading an image needs with a given cache size.
pub struct ReadEstimate {
    /// The memory that the open image retains.
    pub retained_bytes: usize,
    /// The additional memory that is needed only while the image is being opened.
    pub opening_bytes: usize,
}

impl ReadEstimate {
    pub fn peak_bytes(&self) -> usize {
        self.retained_bytes + self.opening_bytes
    }
}

impl ReadMemory {
    pub fn estimate_for_cache(self, cache_bytes: usize) -> ReadEstimate {
        match self.image_bytes <= cache_bytes.max(self.chunk_bytes) {
            true => {
                ReadEstimate { retained_bytes: self.image_bytes, opening_bytes: self.scratch_bytes }
            }
            false => ReadEstimate {
                retained_bytes: cache_bytes.max(self.chunk_bytes)
                    + io_thread_count() * self.chunk_bytes
                    + self.scratch_bytes,
                opening_bytes: 0,
            },
        }
    }
}

impl ChunkReader {
    /// Fails if the image is empty, or if it or its chunks exceed the limits.
    pub fn new(
        sample_type: SampleType,
        shape @ [channels, size @ ..]: Shape,
        chunk_shape: Shape,
        decode: impl Fn(Shape, Shape) -> Result<VoxelBuffer> + Send + Sync + 'static,
    ) -> Result<ChunkReader> {
        ensure!(
            !shape.contains(&0) && !chunk_shape.contains(&0),
            CorruptFile,
            "the image contains no voxels; save it again"
        );
        let len = checked_value_count(channels, size)?;
        let chunk_shape = array::from_fn(|axis| chunk_shape[axis].min(shape[axis]));
        let mut reader = ChunkReader {
            sample_type,
            shape,
            chunk_shape,
            decode: Box::new(decode),
            scratch_bytes: 0,
            stream: None,
        };
        reader.scratch_bytes = 2 * reader.byte_count(chunk_shape);
        ensure!(
            chunk_shape != shape || len <= MAX_IN_MEMORY_VALUES,
            LimitExceeded,
            "an image of {} exceeds the limit of {MAX_IN_MEMORY_VALUES} values for its format; \
             save it as OME-Zarr or tiled TIFF",
            join_display(size.iter().rev(), "×")
        );
        let is_size_valid =
            chunk_shape == shape || checked_product(chunk_shape, MAX_CHUNK_VALUES).is_some();
        let is_count_valid = checked_product(reader.chunks_per_axis(), MAX_CHUNK_COUNT).is_some();
        ensure!(
            is_size_valid && is_count_valid,
            LimitExceeded,
            "chunks of {} exceed the limits of {MAX_CHUNK_COUNT} chunks and {MAX_CHUNK_VALUES} \
             values per chunk; save the image with chunks of a few megabytes",
            join_display(chunk_shape, "×")
        );
        Ok(reader)
    }

    /// Creates a reader for an image that can only be decoded completely.
    pub fn from_single_chunk(
        sample_type: SampleType,
        shape: Shape,
        decode: impl Fn() -> Result<VoxelBuffer> + Send + Sync + 'static,
    ) -> Result<ChunkReader> {
        ChunkReader::new(sample_type, shape, shape, move |_, _| decode())
    }

    /// Applies `convert` to each chunk. Its input has all channels, and its output has `channels`.
    pub fn map_chunks(
        self,
        channels: usize,
        convert: impl Fn(VoxelBuffer) -> Result<VoxelBuffer> + Send + Sync + 'static,
    ) -> ChunkReader {
        let scratch_bytes = self.scratch_bytes + self.byte_count(self.chunk_shape);
        let ChunkReader {
            sample_type,
            shape: [input_channels, z, y, x],
            chunk_shape: [_, dz, dy, dx],
            decode,
            ..
        } = self;
        let decode =
            move |start, [_, z, y, x]: Shape| convert(decode(start, [input_channels, z, y, x])?);
        ChunkReader {
            sample_type,
            shape: [channels, z, y, x],
            chunk_shape: [channels, dz, dy, dx],
            decode: Box::new(decode),
            scratch_bytes,
            stream: None,
        }
    }

    /// Reinterprets the channels of a single plane as the slices of a volume with one channel.
    pub fn into_slices(self) -> ChunkReader {
        let ChunkReader {
            shape: [channels, _, height, width],
            chunk_shape: [_, _, rows, columns],
            decode,
            ..
        } = self;
        let decode = move |[_, _, y, x]: Shape, [_, _, rows, columns]: Shape| {
            let mut block = decode([0, 0, y, x], [channels, 1, rows, columns])?;
            with_values!(&mut block.values, array => array.swap_axes(0, 1));
            Ok(block)
        };
        ChunkReader {
            shape: [1, channels, height, width],
            chunk_shape: [1, channels, rows, columns],
            decode: Box::new(decode),
            stream: None,
            ..self
        }
    }

    /// Sets the scratch memory for decoding a chunk, as a function of the chunk's size in bytes.
    /// The default is twice that size.
    pub fn with_scratch_bytes(self, compute_bytes: impl FnOnce(usize) -> usize) -> ChunkReader {
        ChunkReader { scratch_bytes: compute_bytes(self.byte_count(self.chunk_shape)), ..self }
    }

    pub fn with_stream(self, stream: Option<SliceStream>) -> ChunkReader {
        ChunkReader { stream, ..self }
    }

    pub fn estimate_memory(&self) -> ReadMemory {
        let scratch_bytes = self.chunk_count().min(io_thread_count()) * self.scratch_bytes;
        ReadMemory {
            image_bytes: self.byte_count(self.shape),
            chunk_bytes: self.byte_count(self.chunk_shape),
            scratch_bytes,
        }
    }

    fn chunks_per_axis(&self) -> Shape {
        array::from_fn(|axis| self.shape[axis].div_ceil(self.chunk_shape[axis]))
    }

    fn chunk_count(&self) -> usize {
        self.chunks_per_axis().iter().product()
    }

    fn byte_count(&self, shape: Shape) -> usize {
        shape.iter().product::<usize>() * self.sample_type.in_memory_size()
    }

    fn decode_chunk(&self, mut index: usize) -> Result<VoxelBuffer> {
        check_cancelled()?;
        let mut start = [0; 4];
        for (axis, count) in self.chunks_per_axis().into_iter().enumerate().rev() {
            (start[axis], index) = (index % count * self.chunk_shape[axis], index / count);
        }
        (self.decode)(start, array::from_fn(|n| self.chunk_shape[n].min(self.shape[n] - start[n])))
    }

    /// Decodes the image if it consists of one chunk, and otherwise returns `None`.
    pub fn decode_single_chunk(&self) -> Option<Result<VoxelBuffer>> {
        (self.chunk_count() == 1).then(|| self.decode_chunk(0))
    }

    /// Like [`ChunkReader::into_source`], but returns at once if the image can be decoded as a
    /// stream. Reads then wait for their slices, and the decoder is appended to `decoders`.
    pub fn into_streaming_source(
        mut self,
        path: &Path,
        cache_bytes: usize,
        decoders: &mut Vec<BackgroundDecoder>,
    ) -> Result<Box<dyn Source + Send>> {
        let Some(SliceStream { depth, decode }) = self.stream.take() else {
            return self.into_source(path, cache_bytes);
        };
        self.chunk_shape[1] = depth;
        let (decoder, chunks) = BackgroundDecoder::start(decode, self.chunk_count())?;
        decoders.push(decoder);
        Ok(Box::new(ChunkedSource {
            path: path.into(),
            chunks: self,
            storage: ChunkStorage::Streamed(chunks),
        }))
    }

    /// Returns a source that caches at most `cache_bytes`, but at least one chunk. Errors of later
    /// reads name `path`.
    pub fn into_source(self, path: &Path, cache_bytes: usize) -> Result<Box<dyn Source + Send>> {
        if let Some(block) = self.decode_single_chunk() {
            return Ok(Box::new(block?));
        }
        let storage = if self.byte_count(self.shape) <= cache_bytes {
            let buffers =
                (0..self.chunk_count()).into_par_iter().map(|index| self.decode_chunk(index));
            ChunkStorage::Preloaded(buffers.collect::<Result<_>>()?)
        } else {
            ChunkStorage::Cached(ChunkCache {
                slots: (0..self.chunk_count()).map(|_| Mutex::default()).collect(),
                insertion_order: Mutex::default(),
                capacity: (cache_bytes / self.byte_count(self.chunk_shape)).max(1),
            })
        };
        Ok(Box::new(ChunkedSource { path: path.into(), chunks: self, storage }))
    }
}

enum ChunkStorage {
    Preloaded(Vec<VoxelBuffer>),
    Cached(ChunkCache),
    Streamed(StreamedChunks),
}

/// A first-in, first-out cache: a sweep moves in one direction, so the oldest chunk is evicted.
struct ChunkCache {
    slots: Vec<Mutex<Option<Arc<VoxelBuffer>>>>,
    insertion_order: Mutex<VecDeque<usize>>,
    capacity: usize,
}

impl ChunkCache {
    /// Returns `None` if another thread has locked the chunk's slot and `wait` is false.
    fn get_or_decode(
        &self,
        chunks: &ChunkReader,
        index: usize,
        wait: bool,
    ) -> Result<Option<Arc<VoxelBuffer>>> {
        let mut slot = match self.slots[index].try_lock() {
            Ok(slot) => slot,
            Err(_) if wait => lock_ignoring_poison(&self.slots[index]),
            Err(_) => return Ok(None),
        };
        if slot.is_some() {
            return Ok(slot.clone());
        }
        let block = Arc::clone(slot.insert(chunks.decode_chunk(index)?.into()));
        drop(slot);
        let oldest = {
            let mut insertion_order = lock_ignoring_poison(&self.insertion_order);
            insertion_order.push_back(index);
            if insertion_order.len() > self.capacity { insertion_order.pop_front() } else { None }
        };
        oldest.into_iter().for_each(|index| *lock_ignoring_poison(&self.slots[index]) = None);
        Ok(Some(block))
    }
}

struct ChunkedSource {
    path: PathBuf,
    chunks: ChunkReader,
    storage: ChunkStorage,
}

impl ChunkedSource {
    /// Copies the part of `region` that is in the chunk at `grid_position`. Returns false, without
    /// copying, if another thread has locked that chunk and `wait` is false.
    fn copy_from_chunk(
        &self,
        grid_position: Shape,
        start: Shape,
        region: &mut ArrayViewMut4<f32>,
        wait: bool,
    ) -> Result<bool> {
        let chunk_shape = self.chunks.chunk_shape;
        let counts = self.chunks.chunks_per_axis();
        let index = (0..4).fold(0, |index, axis| index * counts[axis] + grid_position[axis]);
        let first: Shape =
            array::from_fn(|axis| start[axis].max(grid_position[axis] * chunk_shape[axis]));
        let [c, z, y, x] = array::from_fn(|axis| {
            let end = region.shape()[axis]
                .min((grid_position[axis] + 1) * chunk_shape[axis] - start[axis]);
            first[axis] - start[axis]..end
        });
        let start_in_chunk =
            [1, 2, 3].map(|axis| first[axis] - grid_position[axis] * chunk_shape[axis]);
        let part = region.slice_mut(s![c, z, y, x]);
        match &self.storage {
            ChunkStorage::Preloaded(blocks) => {
                blocks[index].read(start_in_chunk, part).map(|()| true)
            }
            ChunkStorage::Streamed(chunks) => {
                chunks.wait_for_chunk(index)?.read(start_in_chunk, part).map(|()| true)
            }
            ChunkStorage::Cached(cache) => {
                match cache.get_or_decode(&self.chunks, index, wait).with_path(&self.path)? {
                    Some(block) => block.read(start_in_chunk, part).map(|()| true),
                    None => Ok(false),
                }
            }
        }
    }
}

impl Source for ChunkedSource {
    fn channels(&self) -> usize {
        self.chunks.shape[0]
    }

    fn size(&self) -> [usize; 3] {
        let [_, size @ ..] = self.chunks.shape;
        size
    }

    fn read(&self, [z, y, x]: [usize; 3], mut region: ArrayViewMut4<'_, f32>) -> Result<()> {
        let start = [0, z, y, x];
        let chunk_shape = self.chunks.chunk_shape;
        let [channels, depths, heights, widths] = array::from_fn(|axis| {
            start[axis] / chunk_shape[axis]
                ..(start[axis] + region.shape()[axis]).div_ceil(chunk_shape[axis])
        });
        // Chunks that another thread is decoding come last, so that the threads share the work.
        let mut deferred = vec![];
        for (c, z) in channels.flat_map(|c| depths.clone().map(move |z| (c, z))) {
            for grid_position in
                heights.clone().flat_map(|y| widths.clone().map(move |x| [c, z, y, x]))
            {
                if !self.copy_from_chunk(grid_position, start, &mut region, false)? {
                    deferred.push(grid_position);
                }
            }
        }
        deferred.into_iter().try_for_each(|position| {
            self.copy_from_chunk(position, start, &mut region, true).map(drop)
        })
    }
}

#[test]
fn regions_are_read_correctly_for_any_chunk_shape_and_cache_size() {
    let mut random = fastrand::Rng::with_seed(7);
    for _ in 0..200 {
        let (shape, chunk_shape) = [9, 5].map(|max| [0; 4].map(|_| random.usize(1..max))).into();
        let image = ndarray::Array4::from_shape_simple_fn(shape, || random.i16(..));
        let to_slice = |[c, z, y, x]: Shape, [channels, depth, height, width]: Shape| {
            s![c..c + channels, z..z + depth, y..y + height, x..x + width]
        };
        let stored = image.clone();
        let decode = move |start, shape| Ok(stored.slice(to_slice(start, shape)).to_owned().into());
        let chunks = ChunkReader::new(SampleType::I16, shape, chunk_shape, decode).unwrap();
        let source = chunks.into_source("a".as_ref(), random.usize(..3000)).unwrap();
        (0..20).into_par_iter().for_each(|seed| {
            let mut random = fastrand::Rng::with_seed(seed);
            let start @ [_, z, y, x] = array::from_fn(|n| random.usize(..shape[n]) * n.min(1));
            let mut size = array::from_fn(|n| random.usize(1..=shape[n] - start[n]));
            size[0] = shape[0];
            let mut region = ndarray::Array4::zeros(size);
            source.read([z, y, x], region.view_mut()).unwrap();
            assert_eq!(region, image.slice(to_slice(start, size)).mapv(f32::from));
        });
    }
}
