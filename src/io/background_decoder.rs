//! Decodes a sequential stream on its own thread, so that inference can start on the first slices.

use std::{
    panic::resume_unwind,
    sync::{Arc, OnceLock, Weak},
    thread::JoinHandle,
};

use crate::{
    error::{Error, Result},
    image::voxel_buffer::VoxelBuffer,
    system::thread_pool::spawn_cancellable,
};

/// Decodes all chunks of an image in order, and passes each to its argument.
pub type DecodeStreamFn =
    Box<dyn FnOnce(&mut dyn FnMut(VoxelBuffer) -> Result<()>) -> Result<()> + Send + Sync>;

/// The chunks of an image. Each is `None` if the decoder failed before reaching it.
pub struct StreamedChunks(Arc<[OnceLock<Option<VoxelBuffer>>]>);

impl StreamedChunks {
    /// Blocks until chunk `index` is decoded. [`BackgroundDecoder::wait`] has the cause of a failure.
    pub fn wait_for_chunk(&self, index: usize) -> Result<&VoxelBuffer> {
        self.0[index].wait().as_ref().ok_or(Error::Stopped)
    }
}

/// Wakes the readers of all chunks that are still missing when the decoder returns or panics.
struct ChunkWriter(Weak<[OnceLock<Option<VoxelBuffer>>]>);

impl Drop for ChunkWriter {
    fn drop(&mut self) {
        if let Some(chunks) = self.0.upgrade() {
            chunks.iter().for_each(|chunk| _ = chunk.set(None));
        }
    }
}

/// A running decoder. It stops early if its chunks are dropped.
#[must_use = "a checksum error is known only at the end of the stream"]
pub struct BackgroundDecoder(JoinHandle<Result<()>>);

impl BackgroundDecoder {
    pub fn start(
        decode: DecodeStreamFn,
        chunk_count: usize,
    ) -> Result<(BackgroundDecoder, StreamedChunks)> {
        let chunks: Arc<[_]> = (0..chunk_count).map(|_| OnceLock::new()).collect();
        let writer = ChunkWriter(Arc::downgrade(&chunks));
        let thread = spawn_cancellable(move || {
            let writer = writer;
            let mut indices = 0..chunk_count;
            decode(&mut |chunk| {
                let (chunks, index) =
                    writer.0.upgrade().zip(indices.next()).ok_or(Error::Stopped)?;
                _ = chunks[index].set(Some(chunk));
                Ok(())
            })
        })?;
        Ok((BackgroundDecoder(thread), StreamedChunks(chunks)))
    }

    /// Waits for the end of the stream. Nothing computed from the chunks is valid until this succeeds.
    pub fn wait(self) -> Result<()> {
        self.0.join().unwrap_or_else(|panic| resume_unwind(panic))
    }
}
