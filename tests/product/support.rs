//! Shared test helpers: fixture paths, label comparison, and a temporary directory in which the
//! binary runs.

use std::{
    collections::BTreeMap,
    ffi::{OsStr, OsString},
    fs,
    path::{Path, PathBuf},
    process::Command,
};

use ndarray::{Array3, Array4, Zip};
use slabwise::{Image, Source};

/// Flags for a model that outputs label 1 where a voxel is above 100, for any window size.
pub const ABOVE_100_3D: &str = "-m data:probes/above-100-3d.onnx --window 4";
pub const ABOVE_100_2D: &str = "-m data:probes/above-100-2d.onnx --window 16";

/// Resolves `path` against the repository root.
pub fn repository_path(path: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join(path)
}

/// Resolves `path` against `tests/data`.
pub fn fixture_path(path: &str) -> PathBuf {
    repository_path("tests/data").join(path)
}

/// Resolves `path` against the directory of third-party models and scans: `SLABWISE_TEST_DATA`, or
/// `../shared` by default. A relative directory starts at the repository root. Panics if the
/// resolved path does not exist.
pub fn external_data_path(path: &str) -> PathBuf {
    let data_root = std::env::var_os("SLABWISE_TEST_DATA").filter(|value| !value.is_empty());
    let resolved = repository_path("").join(data_root.unwrap_or("../shared".into())).join(path);
    assert!(
        resolved.exists(),
        "the external test data {} does not exist; set SLABWISE_TEST_DATA (see docs/contributing.md)",
        resolved.display()
    );
    resolved
}

/// Returns the sorted entry names of the fixture directory `path`. Panics if there are fewer than
/// `min_count`, so that a loop over them cannot pass without checking anything.
#[track_caller]
pub fn list_fixtures(path: &str, min_count: usize) -> Vec<String> {
    let entries = fs::read_dir(fixture_path(path)).unwrap();
    let mut names: Vec<_> =
        entries.map(|entry| entry.unwrap().file_name().into_string().unwrap()).collect();
    names.sort();
    assert!(
        names.len() >= min_count,
        "expected at least {min_count} entries in {path}, got {names:?}"
    );
    names
}

pub fn read_label_map(path: &Path) -> Array3<u16> {
    Image::open(path).and_then(|image| image.read_labels(path)).unwrap().to_u16()
}

/// Returns all values of `image`, with the axes (channel, depth, height, width).
pub fn read_values(image: &Image) -> Array4<f32> {
    let [depth, height, width] = image.size();
    let mut values = Array4::zeros((image.channels(), depth, height, width));
    image.read([0; 3], values.view_mut()).unwrap();
    values
}

/// Returns the fraction of equal labels among the voxels that are foreground in either label map.
pub fn foreground_agreement(actual: &Array3<u16>, expected: &Array3<u16>) -> f64 {
    let count_voxel = |(foreground_count, equal_count), a: &u16, b: &u16| {
        (foreground_count + u32::from(a | b > 0), equal_count + u32::from(a == b && *a > 0))
    };
    let (foreground_count, equal_count) = Zip::from(actual).and(expected).fold((0, 0), count_voxel);
    f64::from(equal_count) / f64::from(foreground_count)
}

/// Requires 99.9% agreement, since rounding can change the argmax of nearly tied logits even in
/// f32.
#[track_caller]
pub fn assert_labels_agree(actual: &Array3<u16>, expected: &Array3<u16>, context: &str) {
    assert!(
        foreground_agreement(actual, expected) >= 0.999,
        "{context}: {}",
        foreground_agreement(actual, expected)
    );
}

/// A temporary directory that is the working directory of the commands that a test runs.
pub struct TestDirectory {
    temp_dir: tempfile::TempDir,
    /// Environment variables for the binary. Later entries override earlier ones.
    pub environment: Vec<(String, OsString)>,
    /// The path of the binary, preceded by any wrapper command and its arguments.
    program: Vec<String>,
}

pub struct CommandOutput {
    pub stdout: String,
    pub stderr: String,
}

impl CommandOutput {
    #[track_caller]
    pub fn assert_stderr_contains(self, expected_messages: &[&str]) -> CommandOutput {
        for message in expected_messages {
            assert!(self.stderr.contains(message), "no '{message}' in: {}", self.stderr);
        }
        self
    }
}

impl TestDirectory {
    pub fn new() -> TestDirectory {
        // Hide all GPUs, so that the results are the same on a machine that has one.
        let environment = vec![
            ("CUDA_VISIBLE_DEVICES".into(), "".into()),
            ("XDG_CACHE_HOME".into(), Path::new(env!("CARGO_TARGET_TMPDIR")).join("cache").into()),
        ];
        let program = vec![env!("CARGO_BIN_EXE_slabwise").into()];
        TestDirectory { temp_dir: tempfile::tempdir().unwrap(), environment, program }
    }

    /// On Linux, limits the binary to `mebibytes` MiB of data and 60 seconds of CPU time.
    pub fn with_memory_limit(mebibytes: usize) -> TestDirectory {
        TestDirectory::with_shell_setup(&format!("ulimit -d {}; ulimit -t 60", mebibytes << 10))
    }

    /// On Linux, runs the shell `commands` before the binary, and limits the binary to two threads.
    pub fn with_shell_setup(commands: &str) -> TestDirectory {
        let mut directory = TestDirectory::new();
        if cfg!(target_os = "linux") {
            let script = format!("{commands}; exec \"$@\"");
            directory.program.splice(..0, ["sh".into(), "-c".into(), script, "sh".into()]);
            directory.environment.push(("RAYON_NUM_THREADS".into(), "2".into()));
        }
        directory
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.temp_dir.path().join(name)
    }

    pub fn write(&self, name: &str, bytes: impl AsRef<[u8]>) {
        fs::create_dir_all(self.path(name).parent().unwrap()).unwrap();
        fs::write(self.path(name), bytes).unwrap();
    }

    pub fn copy_fixture(&self, fixture: &str, name: &str) {
        self.write(name, fs::read(fixture_path(fixture)).unwrap());
    }

    pub fn copy_fixture_tree(&self, fixture: &str, name: &str) {
        let mut file_count = 0;
        for entry in walkdir::WalkDir::new(fixture_path(fixture)).into_iter().flatten() {
            let relative_path = entry.path().strip_prefix(fixture_path(fixture)).unwrap().display();
            if entry.file_type().is_file() {
                self.write(&format!("{name}/{relative_path}"), fs::read(entry.path()).unwrap());
                file_count += 1;
            }
        }
        assert!(file_count > 0, "the fixture directory {fixture} has no files");
    }

    #[track_caller]
    pub fn replace_text(&self, name: &str, old: &str, new: &str) {
        assert!(self.read_text(name).contains(old), "no '{old}' in {name}");
        self.write(name, self.read_text(name).replace(old, new));
    }

    pub fn read(&self, name: &str) -> Vec<u8> {
        fs::read(self.path(name)).unwrap()
    }

    pub fn read_text(&self, name: &str) -> String {
        String::from_utf8(self.read(name)).unwrap()
    }

    pub fn read_labels(&self, name: &str) -> Array3<u16> {
        read_label_map(&self.path(name))
    }

    /// Returns the sorted relative paths of all files under `name`, including hidden files but
    /// excluding the run record.
    pub fn list_files(&self, name: &str) -> Vec<String> {
        let base = self.path(name);
        let entries = walkdir::WalkDir::new(&base).sort_by_file_name().into_iter().flatten();
        let is_record = |name: &OsStr| name.to_string_lossy().starts_with(".slabwise-record-");
        let files =
            entries.filter(|entry| entry.file_type().is_file() && !is_record(entry.file_name()));
        let to_relative = |path: &Path| path.strip_prefix(&base).unwrap().display().to_string();
        files.map(|entry| to_relative(entry.path()).replace('\\', "/")).collect()
    }

    /// Returns the contents of the files that [`Self::list_files`] lists, by relative path.
    pub fn read_files(&self, name: &str) -> BTreeMap<String, Vec<u8>> {
        self.list_files(name)
            .into_iter()
            .map(|file| (file.clone(), self.read(&format!("{name}/{file}"))))
            .collect()
    }

    /// Creates a `slabwise` command that runs in this directory. `command_line` is split at
    /// whitespace. An argument with the prefix `data:`, `root:` or `external:` is a path relative
    /// to the fixtures, the repository or the external test data.
    pub fn create_command(&self, command_line: &str) -> Command {
        let resolve_argument = |argument: &str| match argument.split_once(':') {
            Some(("data", path)) => fixture_path(path),
            Some(("root", path)) => repository_path(path),
            Some(("external", path)) => external_data_path(path),
            _ => argument.into(),
        };
        let mut command = Command::new(&self.program[0]);
        command
            .args(&self.program[1..])
            .args(command_line.split_whitespace().map(resolve_argument))
            .current_dir(self.temp_dir.path())
            .envs(self.environment.iter().cloned());
        command
    }

    /// Runs `command_line`, and asserts that it exits with `expected_status` and does not panic.
    #[track_caller]
    pub fn run(&self, expected_status: i32, command_line: &str) -> CommandOutput {
        let output = self.create_command(command_line).output().unwrap();
        let [stdout, stderr] =
            [output.stdout, output.stderr].map(|bytes| String::from_utf8(bytes).unwrap());
        assert_eq!(
            output.status.code(),
            Some(expected_status),
            "slabwise {command_line}\n{stderr}"
        );
        assert!(!stderr.contains("panicked"), "slabwise {command_line}\n{stderr}");
        CommandOutput { stdout, stderr }
    }
}
