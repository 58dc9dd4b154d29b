//! Large buffers that are mapped directly from the operating system.

use std::ops::{Deref, DerefMut};

use memmap2::MmapMut;

use crate::error::{Result, error};

/// A zero-initialized, page-aligned f32 buffer, backed by huge pages where the OS allows it.
pub struct AlignedBuffer(MmapMut);

impl AlignedBuffer {
    pub fn zeroed(len: usize) -> Result<AlignedBuffer> {
        let bytes = len.max(1) * size_of::<f32>();
        let mapping = MmapMut::map_anon(bytes).map_err(|error| {
            let message = format!(
                "cannot allocate {} MiB ({error}); reduce `window=`, or set `max_memory=`",
                bytes >> 20
            );
            error!(OutOfMemory, source = error, "{message}")
        })?;
        // A failure of this hint affects only speed.
        #[cfg(target_os = "linux")]
        let _ = mapping.advise(memmap2::Advice::HugePage);
        Ok(AlignedBuffer(mapping))
    }
}

impl Deref for AlignedBuffer {
    type Target = [f32];

    fn deref(&self) -> &[f32] {
        bytemuck::cast_slice(&self.0)
    }
}

impl DerefMut for AlignedBuffer {
    fn deref_mut(&mut self) -> &mut [f32] {
        bytemuck::cast_slice_mut(&mut self.0)
    }
}
