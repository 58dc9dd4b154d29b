//! Atomic file writes, and path utilities.

use std::{
    fs,
    io::{self, BufWriter, ErrorKind},
    path::{Component, Path, PathBuf},
};

use walkdir::WalkDir;

use crate::error::Result;

pub type FileWriter<'a> = BufWriter<&'a mut fs::File>;

/// Creates the parent directory of `path`, and returns its absolute path.
pub fn create_parent_directory(path: &Path) -> Result<PathBuf> {
    let mut directory = std::path::absolute(path)?;
    directory.pop();
    fs::create_dir_all(&directory)?;
    Ok(directory)
}

/// Writes a hidden temporary file in the directory of `path`, then renames it to `path`. After a
/// failure, the temporary file is removed and `path` is unchanged.
pub fn write_atomically(
    path: &Path,
    write: impl FnOnce(&mut FileWriter) -> Result<()>,
) -> Result<()> {
    let directory = create_parent_directory(path)?;
    // tempfile's default mode is 0600. `create_new` applies the user's umask instead.
    let mut file = tempfile::Builder::new()
        .prefix(".slabwise-")
        .make_in(directory, |path| fs::File::create_new(path))?;
    let mut buffered = BufWriter::new(file.as_file_mut());
    write(&mut buffered)?;
    sync_file(buffered.into_inner().map_err(|error| error.into_error())?)?;
    file.persist(path).map_err(|failure| failure.error)?;
    Ok(())
}

/// Like [`write_atomically`], for a directory. An existing `path` is replaced only after the new
/// directory is complete.
pub fn write_directory_atomically(
    path: &Path,
    write: impl FnOnce(&Path) -> Result<()>,
) -> Result<()> {
    let staging =
        tempfile::Builder::new().prefix(".slabwise-").tempdir_in(create_parent_directory(path)?)?;
    let [new, old] = ["new", "old"].map(|name| staging.path().join(name));
    fs::create_dir(&new)?;
    write(&new)?;
    let mut directories =
        WalkDir::new(&new).into_iter().flatten().filter(|entry| entry.file_type().is_dir());
    directories.try_for_each(|entry| sync_directory(entry.path()))?;
    if path.symlink_metadata().is_ok() {
        fs::rename(path, &old)?;
    }
    Ok(fs::rename(new, path).inspect_err(|_| _ = fs::rename(old, path))?)
}

/// Whether `error` means that the file system cannot sync, as on some SMB and FUSE mounts.
fn is_sync_unsupported(error: &io::Error) -> bool {
    // On macOS, F_FULLFSYNC fails with ENOTSUP or ENOTTY, which have no `ErrorKind`.
    matches!(error.kind(), ErrorKind::InvalidInput | ErrorKind::Unsupported)
        || cfg!(target_os = "macos") && matches!(error.raw_os_error(), Some(45 | 25))
}

/// Flushes `file` to the disk, if the file system supports that.
pub fn sync_file(file: &fs::File) -> io::Result<()> {
    match file.sync_all() {
        Err(error) if is_sync_unsupported(&error) => Ok(()),
        result => result,
    }
}

/// Flushes the entries of the directory at `path` to the disk, if the system supports that.
pub fn sync_directory(path: &Path) -> Result<()> {
    match fs::File::open(path.join(".")).and_then(|directory| sync_file(&directory)) {
        Err(error) if cfg!(unix) && error.kind() != ErrorKind::PermissionDenied => {
            Err(error.into())
        }
        _ => Ok(()),
    }
}

pub fn append_suffix(stem: &Path, suffix: &str) -> PathBuf {
    let mut path = stem.as_os_str().to_owned();
    path.push(suffix);
    path.into()
}

pub fn is_hidden(path: &Path) -> bool {
    path.file_name().is_some_and(|name| name.as_encoded_bytes().starts_with(b"."))
}

/// Resolves `name` relative to the directory of `file`. Returns `None` if it leaves that directory.
pub fn resolve_sibling_path(file: &Path, name: &Path) -> Option<PathBuf> {
    let directory = file.parent()?;
    let name = name.trim_prefix(canonicalize_lenient(directory));
    let stays_inside =
        name.components().all(|part| matches!(part, Component::Normal(_) | Component::CurDir));
    stays_inside.then(|| directory.join(name))
}

/// Returns the absolute path with symbolic links resolved. The path need not exist.
pub fn canonicalize_lenient(path: &Path) -> PathBuf {
    if let Ok(existing) = path.canonicalize() {
        return existing;
    }
    let mut parts = path.components();
    match parts.next_back() {
        None => std::env::current_dir().unwrap_or_default(),
        Some(Component::ParentDir) => {
            let directory = canonicalize_lenient(parts.as_path());
            directory.parent().unwrap_or(&directory).to_owned()
        }
        Some(last) => {
            let joined = canonicalize_lenient(parts.as_path()).join(last);
            joined.canonicalize().unwrap_or(joined)
        }
    }
}

pub fn is_same_file(a: &Path, b: &Path) -> bool {
    canonicalize_lenient(a) == canonicalize_lenient(b)
}

#[cfg(test)]
mod tests {
    use std::io::Write;

    use super::*;
    use crate::error::error;

    #[test]
    fn failed_write_keeps_the_old_file_and_removes_the_temporary_file() {
        let directory = tempfile::tempdir().unwrap();
        let path = directory.path().join("a.txt");
        fs::write(&path, "old").unwrap();
        let write_partially = |file: &mut FileWriter| {
            file.write_all(b"ne").map_err(Into::into).and(Err(error!(Invalid, "full")))
        };
        assert!(write_atomically(&path, write_partially).is_err());
        assert_eq!(fs::read_to_string(&path).unwrap(), "old");
        assert_eq!(fs::read_dir(directory.path()).unwrap().count(), 1);
    }

    #[test]
    fn path_through_a_missing_directory_resolves_to_the_same_file() {
        let directory = tempfile::tempdir().unwrap();
        fs::write(directory.path().join("a"), "").unwrap();
        assert!(is_same_file(&directory.path().join("new/../a"), &directory.path().join("a")));
    }
}

#[cfg(target_os = "linux")]
#[test]
fn unsupported_sync_is_not_an_error() {
    // Like some FUSE and SMB mounts, procfs has no sync operation.
    let file = fs::File::open("/proc/self/status").unwrap();
    assert!(file.sync_all().is_err() && sync_file(&file).is_ok());
    assert!(sync_directory("/proc/self".as_ref()).is_ok());
}
