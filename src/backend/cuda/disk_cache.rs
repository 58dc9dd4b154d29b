//! Caches the fastest tile of each convolution and passed self-tests on disk.
//!
//! Every entry can be recomputed, so the directory can be deleted at any time.

use std::{fs, io::Write, path::PathBuf};

use crate::{
    error::Result,
    system::{filesystem::write_atomically, fingerprint::hash_bytes},
};

pub struct DiskCache {
    /// `None` disables caching.
    pub directory: Option<PathBuf>,
    /// Identifies what all entries depend on: the device, the driver and the kernels.
    pub environment_key: String,
}

impl DiskCache {
    /// Returns the cached value for `key`, or calls `compute` and caches its result. Errors are
    /// not cached.
    pub fn get_or_compute(
        &self,
        key: &str,
        compute: impl FnOnce() -> Result<Vec<u8>>,
    ) -> Result<Vec<u8>> {
        let Some(directory) = &self.directory else { return compute() };
        let file_name = hash_bytes(format!("{}\0{key}", self.environment_key));
        let path = directory.join(&file_name);
        // A file is a checksum followed by the value. The checksum detects a corrupt file, and
        // has as many digits as the file name.
        let checksum = |value: &[u8]| hash_bytes([file_name.as_bytes(), value].concat());
        let contents = fs::read(&path).unwrap_or_default();
        match contents.split_at_checked(file_name.len()) {
            Some((stored, value)) if stored == checksum(value).as_bytes() => Ok(value.to_vec()),
            _ => compute().inspect(|value| {
                // If the directory is read-only, the value is recomputed on every run.
                let _ = write_atomically(&path, |writer| {
                    Ok(writer.write_all(&[checksum(value).as_bytes(), value].concat())?)
                });
            }),
        }
    }
}

#[test]
fn returns_only_complete_entries_of_the_same_environment() {
    let directory = tempfile::tempdir().unwrap();
    let get = |environment_key: &str, value: u8| {
        let cache = DiskCache {
            directory: Some(directory.path().into()),
            environment_key: environment_key.into(),
        };
        cache.get_or_compute("key", || Ok(vec![value; 2])).unwrap()[0]
    };
    assert_eq!([get("old", 1), get("old", 2), get("new", 3)], [1, 1, 3]);
    for path in fs::read_dir(directory.path()).unwrap().map(|entry| entry.unwrap().path()) {
        let contents = fs::read(&path).unwrap();
        fs::write(&path, &contents[..contents.len() - 1]).unwrap();
    }
    assert_eq!(get("old", 4), 4);
}
