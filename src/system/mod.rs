//! Operating system services: files, memory, threads and fingerprints.

pub mod aligned_buffer;
pub mod filesystem;
pub mod fingerprint;
pub mod memory;
pub mod python_json;
pub mod thread_pool;
