//! Stores the arguments that select the cases of a run, so that `status` can find the cases again.
//!
//! The arguments contain absolute paths, so they are saved in the user's cache directory. The run
//! record contains only their hash.

use std::{fs, io::Write, path::PathBuf};

use serde::{Deserialize, Serialize};

use super::series_filter::SeriesFilter;
use crate::system::{filesystem::write_atomically, fingerprint::hash_bytes};

#[derive(Clone, Default, Serialize, Deserialize)]
pub struct CaseQuery {
    pub inputs: Vec<PathBuf>,
    pub excluded: Vec<PathBuf>,
    /// The preferred extension of `nnunet-predict`'s inputs.
    pub extension: Option<String>,
    pub series_filter: SeriesFilter,
    /// The channel count of a model that takes one file per channel.
    pub channel_count: Option<usize>,
    pub previous: Option<PathBuf>,
    pub ground_truth: Option<PathBuf>,
}

fn get_cache_path(key: &str) -> Option<PathBuf> {
    let is_hash = key.bytes().all(|byte| byte.is_ascii_hexdigit());
    Some(dirs::cache_dir().filter(|_| is_hash)?.join("slabwise/inputs").join(key))
}

impl CaseQuery {
    pub fn iter_paths(&self) -> impl Iterator<Item = &PathBuf> {
        self.inputs.iter().chain(&self.excluded).chain(&self.previous).chain(&self.ground_truth)
    }

    /// Saves the query with absolute paths. Returns the key for `CaseQuery::load`, or `None` if
    /// the cache cannot be written.
    pub fn save(&self) -> Option<String> {
        let mut query = self.clone();
        let CaseQuery { inputs, excluded, previous, ground_truth, .. } = &mut query;
        for path in inputs.iter_mut().chain(excluded).chain(previous).chain(ground_truth) {
            *path = std::path::absolute(&*path).ok()?;
        }
        let json = serde_json::to_vec(&query).ok()?;
        let key = hash_bytes(&json);
        let path = get_cache_path(&key)?;
        if !path.exists() {
            let mut builder = fs::DirBuilder::new();
            #[cfg(unix)]
            std::os::unix::fs::DirBuilderExt::mode(&mut builder, 0o700);
            builder.recursive(true).create(path.parent()?).ok()?;
            write_atomically(&path, |file| Ok(file.write_all(&json)?)).ok()?;
        }
        Some(key)
    }

    #[cfg(feature = "cli")]
    pub fn load(key: &str) -> Option<CaseQuery> {
        serde_json::from_slice(&fs::read(get_cache_path(key)?).ok()?).ok()
    }
}
