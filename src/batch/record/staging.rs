//! A hidden directory that stores outputs until all of them are complete and recorded.
//!
//! The directory is a sibling of the final outputs and has a unique name. Its run holds a lock on a
//! file in it, which tells other runs that it is not abandoned.

use std::{
    collections::{HashMap, HashSet},
    fs::{self, File},
    io::ErrorKind,
    path::{Path, PathBuf},
};

use crate::{
    error::{Error, PathContext, Result},
    io::{FileFormat, Georeference},
    system::{
        filesystem::{create_parent_directory, is_hidden, is_same_file},
        fingerprint::hash_bytes,
    },
};

const LOCK_FILE: &str = ".lock";

/// Returns the name prefix of the staging directories whose first output is `output`.
fn format_prefix(output: &Path, owner: &str) -> String {
    let name =
        [output.file_name().unwrap_or_default().as_encoded_bytes(), owner.as_bytes()].concat();
    format!(".slabwise-{}", &hash_bytes(name)[..16])
}

pub struct StagingDirectory {
    path: PathBuf,
    lock: Option<File>,
    /// The sidecar files of a replaced output, which would be wrong for the new output.
    obsolete_sidecars: Vec<PathBuf>,
    /// The final paths, which are all in one directory. They are published in reverse order.
    pub outputs: Vec<PathBuf>,
}

impl StagingDirectory {
    /// `outputs` must not be empty. `owner` distinguishes shards that write the same files.
    pub fn create(outputs: Vec<PathBuf>, owner: &str) -> Result<StagingDirectory> {
        let create = |output: &Path| loop {
            let prefix = format_prefix(output, owner) + "-";
            let mut builder = tempfile::Builder::new();
            let path = builder.prefix(&prefix).tempdir_in(create_parent_directory(output)?)?.keep();
            // Until the lock is held, another run may remove the directory as abandoned.
            let lock = match File::create(path.join(LOCK_FILE)) {
                Err(error) if error.kind() == ErrorKind::NotFound => continue,
                result => result?,
            };
            // If the file system has no locks, other runs cannot lock and remove the directory either.
            let _ = lock.lock();
            if path.join(LOCK_FILE).exists() {
                return Ok::<_, Error>((path, lock));
            }
        };
        let (path, lock) = create(&outputs[0]).with_path(&outputs[0])?;
        Ok(StagingDirectory { path, lock: Some(lock), obsolete_sidecars: vec![], outputs })
    }

    /// Removes the staging directories that killed runs have left. `outputs` yields the first
    /// output of each case.
    pub fn remove_abandoned(outputs: impl Iterator<Item = PathBuf>, owner: &str) {
        let mut prefixes = HashMap::<PathBuf, HashSet<String>>::new();
        for output in outputs {
            prefixes
                .entry(output.with_file_name("."))
                .or_default()
                .insert(format_prefix(&output, owner));
        }
        for (directory, prefixes) in prefixes {
            for entry in fs::read_dir(directory).into_iter().flatten().flatten() {
                let name = entry.file_name();
                let prefix = name.to_str().and_then(|name| name.rsplit_once('-'));
                if prefix.is_some_and(|(prefix, _)| prefixes.contains(prefix)) {
                    let _ = match File::options().write(true).open(entry.path().join(LOCK_FILE)) {
                        Ok(lock) if lock.try_lock().is_ok() => fs::remove_dir_all(entry.path()),
                        _ => fs::remove_dir(entry.path()),
                    };
                }
            }
        }
    }

    /// Returns the path at which `output` is stored until it is published.
    pub fn staged_path(&self, output: &Path) -> PathBuf {
        self.path.join(output.file_name().unwrap_or_default())
    }

    /// Calls `operation` with the staged path of `output`. Errors name the final path instead.
    pub fn with_staged_path<T>(
        &self,
        output: &Path,
        operation: impl FnOnce(&Path) -> Result<T>,
    ) -> Result<T> {
        operation(&self.staged_path(output)).map_err(|error| match error {
            Error::File { path, cause } if path.starts_with(&self.path) => cause.with_path(output),
            other => other.with_path(output),
        })
    }

    /// Adds the extra files that the format writers created, such as world files, to `outputs`, and
    /// returns them. A sidecar whose final path is one of `input_files` is not published.
    pub fn add_sidecars(&mut self, input_files: &[PathBuf]) -> Result<&[PathBuf]> {
        let output_count = self.outputs.len();
        for entry in fs::read_dir(&self.path)? {
            let path = self.outputs[0].with_file_name(entry?.file_name());
            let is_input = || input_files.iter().any(|file| is_same_file(file, &path));
            if !is_hidden(&path) && !self.outputs.contains(&path) && !is_input() {
                self.outputs.push(path);
            }
        }
        self.outputs[output_count..].sort();
        Ok(&self.outputs[output_count..])
    }

    /// Makes `publish` remove the world file of the existing `output`, unless it is in `input_files`.
    pub fn discard_old_georeference(&mut self, output: &Path, input_files: &[PathBuf]) {
        let is_input = |path: &PathBuf| input_files.iter().any(|file| is_same_file(file, path));
        let sidecars = Georeference::get_sidecar_paths(output).into_iter();
        self.obsolete_sidecars =
            sidecars.filter(|path| output.is_file() && path.is_file() && !is_input(path)).collect();
    }

    /// Removes the `outdated` files, and renames the outputs to their final paths, replacing any
    /// existing files.
    pub fn publish(self, outdated: &[PathBuf]) -> Result<()> {
        let discard = |path: &Path| {
            let target =
                self.path.join(format!(".{}", hash_bytes(path.as_os_str().as_encoded_bytes())));
            match fs::rename(path, target) {
                Err(error) if error.kind() == ErrorKind::NotFound => Ok(()),
                result => result.with_path(path),
            }
        };
        outdated.iter().chain(&self.obsolete_sidecars).try_for_each(|path| discard(path))?;
        // Remove these first: an old detached header must never describe the new data file, and a
        // rename cannot replace a non-empty directory.
        for output in &self.outputs {
            if self.staged_path(output).is_dir() || FileFormat::detached_data_path(output).is_some()
            {
                discard(output)?;
            }
        }
        let rename = |output: &PathBuf| match fs::rename(self.staged_path(output), output) {
            // A concurrent run has just published the same directory.
            Err(error) if error.kind() == ErrorKind::DirectoryNotEmpty => Ok(()),
            result => result.with_path(output),
        };
        self.outputs.iter().rev().try_for_each(rename)
    }
}

impl Drop for StagingDirectory {
    fn drop(&mut self) {
        // NFS and Windows cannot remove a directory that contains an open file.
        self.lock = None;
        let _ = fs::remove_dir_all(&self.path);
    }
}
