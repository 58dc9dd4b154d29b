//! Fingerprints that detect whether files have changed.

use std::{
    fs::{File, Metadata},
    path::{Path, PathBuf},
    time::UNIX_EPOCH,
};

use positioned_io::ReadAt;
use rayon::prelude::*;
use serde::{Deserialize, Serialize};
use twox_hash::XxHash3_128;
use walkdir::WalkDir;

use super::thread_pool::check_cancelled;
use crate::error::{PathContext, Result, error};

/// The version of the serializations that the fingerprints of models, recipes and scoring hash.
pub const FINGERPRINT_VERSION: u32 = 2;

/// Files whose total size exceeds this are identified only by their sizes and modification times.
const MAX_HASHED_BYTES: u64 = 4 << 30;
const HASH_BLOCK_BYTES: u64 = 1 << 20;

/// Returns the 128-bit XXH3 hash of `bytes` as 32 hexadecimal digits.
pub fn hash_bytes(bytes: impl AsRef<[u8]>) -> String {
    format!("{:032x}", XxHash3_128::oneshot(bytes.as_ref()))
}

/// A list of files, in which directories are expanded recursively.
struct FileList(Vec<FileEntry>);

struct FileEntry {
    path: PathBuf,
    /// The path relative to the listed directory. It is empty for a file that was listed directly.
    relative_path: String,
    metadata: Metadata,
}

impl FileList {
    fn collect(paths: &[impl AsRef<Path>]) -> Result<FileList> {
        let mut entries = vec![];
        for root in paths.iter().map(AsRef::as_ref) {
            for entry in WalkDir::new(root).follow_links(true).sort_by_file_name() {
                let entry = entry.map_err(std::io::Error::from).with_path(root)?;
                let metadata = entry.path().metadata().with_path(root)?;
                let relative_path = entry.path().trim_prefix(root).to_string_lossy().into();
                entries.extend(metadata.is_file().then(|| FileEntry {
                    path: entry.into_path(),
                    relative_path,
                    metadata,
                }));
            }
        }
        Ok(FileList(entries))
    }

    /// Hashes the `Debug` output of `get_fields` for each file. It must return only standard-library
    /// numbers, tuples and options, so that renaming a type cannot change stored fingerprints.
    fn hash_metadata<T: std::fmt::Debug>(&self, get_fields: impl Fn(&Metadata) -> T) -> String {
        hash_bytes(
            self.0
                .iter()
                .map(|entry| format!("{} {:?}\n", entry.relative_path, get_fields(&entry.metadata)))
                .collect::<String>(),
        )
    }

    fn hash_sizes_and_mtimes(&self) -> String {
        let get_mtime = |metadata: &Metadata| {
            metadata.modified().ok()?.duration_since(UNIX_EPOCH).ok().map(|time| time.as_nanos())
        };
        self.hash_metadata(|metadata| (metadata.len(), get_mtime(metadata)))
    }

    /// Hashes the status change times (ctime), which programs cannot set. Systems other than Unix
    /// use the creation times.
    fn hash_ctimes(&self) -> String {
        #[cfg(unix)]
        use std::os::unix::fs::MetadataExt;
        #[cfg(unix)]
        return self.hash_metadata(|metadata| (metadata.ctime(), metadata.ctime_nsec()));
        #[cfg(not(unix))]
        self.hash_metadata(|metadata| metadata.created().ok())
    }

    fn hash_contents(&self) -> Result<String> {
        let hash_file = |FileEntry { path, relative_path, metadata }: &FileEntry| {
            let file = File::open(path)?;
            let len = metadata.len();
            let hash_block = |buffer: &mut Vec<u8>, index| {
                check_cancelled()?;
                buffer.resize(HASH_BLOCK_BYTES.min(len - index * HASH_BLOCK_BYTES) as usize, 0);
                file.read_exact_at(index * HASH_BLOCK_BYTES, buffer)?;
                Ok(hash_bytes(buffer))
            };
            let blocks =
                (0..len.div_ceil(HASH_BLOCK_BYTES)).into_par_iter().map_init(Vec::new, hash_block);
            Ok::<_, crate::Error>(format!(
                "{relative_path} {}\n",
                blocks.collect::<Result<String>>()?
            ))
        };
        Ok(hash_bytes(
            self.0
                .par_iter()
                .map(|entry| hash_file(entry).with_path(&entry.path))
                .collect::<Result<String>>()?,
        ))
    }
}

/// Hashes the contents of the files at `paths`, without a size limit.
pub fn hash_contents(paths: &[PathBuf]) -> Result<String> {
    FileList::collect(paths)?.hash_contents()
}

/// Identifies the contents of files. They are read again only if their sizes or times differ.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Fingerprint {
    /// `None` if the files exceed [`MAX_HASHED_BYTES`], or only their metadata was used.
    #[serde(rename = "content")]
    content_hash: Option<String>,
    /// The hash of the sizes and modification times.
    #[serde(rename = "stamp")]
    metadata_hash: String,
    #[serde(rename = "changed", default, skip_serializing_if = "Option::is_none")]
    ctime_hash: Option<String>,
}

impl Fingerprint {
    pub fn compute(paths: &[impl AsRef<Path>]) -> Result<Fingerprint> {
        let files = FileList::collect(paths)?;
        let is_hashed =
            files.0.iter().map(|entry| entry.metadata.len()).sum::<u64>() <= MAX_HASHED_BYTES;
        let content_hash = is_hashed.then(|| files.hash_contents()).transpose()?;
        Ok(Fingerprint {
            content_hash,
            metadata_hash: files.hash_sizes_and_mtimes(),
            ctime_hash: is_hashed.then(|| files.hash_ctimes()),
        })
    }

    /// Uses only the sizes and modification times of the files.
    pub fn from_metadata(paths: &[impl AsRef<Path>]) -> Result<Fingerprint> {
        Ok(Fingerprint {
            content_hash: None,
            metadata_hash: FileList::collect(paths)?.hash_sizes_and_mtimes(),
            ctime_hash: None,
        })
    }

    /// Fails if the files were rewritten since this fingerprint was taken.
    pub fn check_unchanged(&self, paths: &[PathBuf]) -> Result<()> {
        match paths.first() {
            Some(path) if !self.matches_files(paths) => Err(error!(
                Invalid,
                "the file changed while it was being read; run the command again once the file is \
                 complete"
            ))
            .with_path(path),
            _ => Ok(()),
        }
    }

    /// Computes the fingerprint of a file or directory before it is renamed, which changes its ctime.
    pub fn compute_for_output(path: &Path) -> Result<Fingerprint> {
        Fingerprint::compute(&[path])
            .map(|fingerprint| Fingerprint { ctime_hash: None, ..fingerprint })
    }

    /// Whether both fingerprints identify the same contents.
    pub fn has_same_content(&self, other: &Fingerprint) -> bool {
        self.content_hash == other.content_hash
            && (self.content_hash.is_some() || self.metadata_hash == other.metadata_hash)
    }

    pub fn matches_files(&self, paths: &[impl AsRef<Path>]) -> bool {
        FileList::collect(paths).is_ok_and(|files| {
            self.metadata_hash == files.hash_sizes_and_mtimes()
                && self.ctime_hash.as_ref().is_none_or(|hash| *hash == files.hash_ctimes())
                || self.content_hash.is_some() && self.content_hash == files.hash_contents().ok()
        })
    }
}

#[test]
fn fingerprint_depends_on_content_and_not_on_modification_time() {
    let directory = tempfile::tempdir().unwrap();
    let path = directory.path().join("a");
    let mut bytes = vec![7; 3 * HASH_BLOCK_BYTES as usize + 5];
    let save = |bytes: &[u8], seconds| {
        // File timestamps have a resolution of a few milliseconds.
        std::thread::sleep(std::time::Duration::from_millis(20));
        std::fs::write(&path, bytes).unwrap();
        let file = File::options().write(true).open(&path).unwrap();
        file.set_modified(UNIX_EPOCH + std::time::Duration::from_secs(seconds)).unwrap();
    };
    save(&bytes, 1);
    let fingerprint = Fingerprint::compute(&[directory.path()]).unwrap();
    save(&bytes, 2);
    assert!(fingerprint.matches_files(&[directory.path()]));
    bytes[3 * HASH_BLOCK_BYTES as usize + 4] = 8;
    save(&bytes, if cfg!(unix) { 1 } else { 3 });
    assert!(!fingerprint.matches_files(&[directory.path()]));
}
