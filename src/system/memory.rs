//! Memory usage and limits, in bytes.
//!
//! On Linux the values are from procfs and the control groups; on other systems, from `sysinfo`.

use std::{fs, path::Path};

use crate::error::{Result, ensure};

/// The memory limit of a step whose usage depends on the voxel values, and so cannot be planned.
#[derive(Clone, Copy, Debug)]
pub struct ScratchLimit {
    pub available_bytes: usize,
    /// The budget of the whole process, for the error message.
    pub budget_bytes: usize,
}

impl ScratchLimit {
    pub const UNLIMITED: ScratchLimit =
        ScratchLimit { available_bytes: usize::MAX, budget_bytes: usize::MAX };

    pub fn extend(self, extra_bytes: usize) -> ScratchLimit {
        ScratchLimit { available_bytes: self.available_bytes.saturating_add(extra_bytes), ..self }
    }

    /// Fails unless `bytes` are available. `purpose` names what they are for.
    pub fn check(self, bytes: usize, purpose: &str) -> Result<()> {
        ensure!(
            bytes <= self.available_bytes,
            OutOfMemory,
            "computing the {purpose} of the labels needs {}, but the memory budget of {} leaves {}; \
             increase `max_memory=` by the difference",
            format_mib(bytes),
            format_mib(self.budget_bytes),
            format_mib(self.available_bytes)
        );
        Ok(())
    }
}

/// Returns the number on the line of `file` whose first word is `name`.
fn read_numeric_field(file: impl AsRef<Path>, name: &str) -> Option<usize> {
    let text = fs::read_to_string(file).ok()?;
    let mut words =
        text.lines().map(str::split_whitespace).find(|words| words.clone().next() == Some(name))?;
    words.nth(1)?.parse().ok()
}

/// Returns the current resident set size of the process.
pub fn read_resident_bytes() -> Option<usize> {
    cfg_select! {
        target_os = "linux" => {
            read_numeric_field("/proc/self/status", "VmRSS:").map(|kibibytes| kibibytes << 10)
        }
        _ => portable::read_resident_bytes(),
    }
}

/// Returns the peak resident set size of the process, or `None` on systems other than Linux.
pub fn read_peak_bytes() -> Option<usize> {
    read_numeric_field("/proc/self/status", "VmHWM:").map(|kibibytes| kibibytes << 10)
}

/// Returns how much more memory the process can use without swapping or exceeding the limit of a
/// control group.
pub fn read_available_bytes() -> Option<usize> {
    cfg_select! {
        target_os = "linux" => read_available_bytes_under("/".as_ref()),
        _ => portable::read_available_bytes(),
    }
}

/// The implementations for systems other than Linux. The unit tests run them on Linux too.
#[cfg(any(test, not(target_os = "linux")))]
mod portable {
    use sysinfo::{ProcessRefreshKind, ProcessesToUpdate, System};

    /// `sysinfo` reports 0 for a value that it cannot read.
    fn to_known_bytes(bytes: u64) -> Option<usize> {
        usize::try_from(bytes).ok().filter(|&bytes| bytes > 0)
    }

    pub fn read_resident_bytes() -> Option<usize> {
        let pid = sysinfo::get_current_pid().ok()?;
        let mut system = System::new().ok()?;
        let fields = ProcessRefreshKind::nothing().with_memory();
        system.refresh_processes_specifics(ProcessesToUpdate::Some(&[pid]), false, fields);
        to_known_bytes(system.process(pid)?.memory())
    }

    pub fn read_available_bytes() -> Option<usize> {
        let mut system = System::new().ok()?;
        system.refresh_memory();
        to_known_bytes(system.available_memory())
    }

    #[test]
    fn sysinfo_reports_resident_and_available_memory() {
        assert!(read_resident_bytes() > Some(1 << 20));
        assert!(read_available_bytes() > Some(1 << 20));
    }
}

/// The file and field names of the memory controller in one version of Linux control groups.
struct CgroupLayout {
    /// The controller's directory, relative to /sys/fs/cgroup.
    mount_directory: &'static str,
    limit_files: &'static [&'static str],
    usage_file: &'static str,
    /// The fields of memory.stat for the page cache, which counts as used but can be reclaimed.
    page_cache_fields: [&'static str; 2],
}

const CGROUP_V1: CgroupLayout = CgroupLayout {
    mount_directory: "memory",
    limit_files: &["memory.limit_in_bytes"],
    usage_file: "memory.usage_in_bytes",
    page_cache_fields: ["total_inactive_file", "total_active_file"],
};

const CGROUP_V2: CgroupLayout = CgroupLayout {
    mount_directory: "",
    limit_files: &["memory.max", "memory.high"],
    usage_file: "memory.current",
    page_cache_fields: ["inactive_file", "active_file"],
};

impl CgroupLayout {
    /// Returns the unused part of the limit of the group in `directory`, if it has a limit.
    fn read_available_bytes(&self, directory: &Path) -> Option<usize> {
        let read_number = |name: &str| {
            fs::read_to_string(directory.join(name)).ok()?.trim().parse::<usize>().ok()
        };
        let page_cache_bytes: usize = self
            .page_cache_fields
            .iter()
            .filter_map(|field| read_numeric_field(directory.join("memory.stat"), field))
            .sum();
        let limit = self.limit_files.iter().filter_map(|name| read_number(name)).min()?;
        let used_bytes = read_number(self.usage_file).unwrap_or(0).saturating_sub(page_cache_bytes);
        Some(limit.saturating_sub(used_bytes))
    }
}

/// Reads the available memory from the procfs and sysfs that are mounted under `root`.
#[cfg_attr(not(target_os = "linux"), allow(dead_code))]
fn read_available_bytes_under(root: &Path) -> Option<usize> {
    let system_bytes = read_numeric_field(root.join("proc/meminfo"), "MemAvailable:")? << 10;
    let memberships = fs::read_to_string(root.join("proc/self/cgroup")).unwrap_or_default();
    let read_cgroup_bytes = |line: &str| {
        let (controllers, path) = line.split_once(':')?.1.split_once(':')?;
        let layout = match controllers {
            "" => CGROUP_V2,
            _ if controllers.split(',').any(|name| name == "memory") => CGROUP_V1,
            _ => return None,
        };
        let mount = root.join("sys/fs/cgroup").join(layout.mount_directory);
        // A job scheduler sets its limit on an ancestor of the process's group.
        let groups = Path::new(path.trim_start_matches('/')).ancestors();
        groups.filter_map(|group| layout.read_available_bytes(&mount.join(group))).min()
    };
    Some(memberships.lines().filter_map(read_cgroup_bytes).fold(system_bytes, usize::min))
}

/// Formats `bytes` in mebibytes, rounded up.
pub fn format_mib(bytes: usize) -> String {
    format!("{} MiB", bytes.div_ceil(1 << 20))
}

#[test]
fn available_memory_is_the_minimum_over_system_and_cgroup_limits() {
    let read_with_files = |files: &[(&str, &str)]| {
        let root = tempfile::tempdir().unwrap();
        for (name, text) in
            files.iter().chain(&[("proc/meminfo", "MemFree: 1 kB\nMemAvailable:   8 kB\n")])
        {
            let path = root.path().join(name.replace('~', "sys/fs/cgroup"));
            fs::create_dir_all(path.parent().unwrap())
                .and_then(|()| fs::write(path, text))
                .unwrap();
        }
        read_available_bytes_under(root.path())
    };
    assert_eq!(read_with_files(&[]), Some(8192));
    let cgroup_v2 = [
        ("proc/self/cgroup", "0::/job/step\n"),
        ("~/job/step/memory.max", "max\n"),
        ("~/job/memory.max", "2000\n"),
        ("~/job/memory.current", "900\n"),
        ("~/job/memory.stat", "anon 500\ninactive_file 300\nactive_file 100\n"),
    ];
    assert_eq!(read_with_files(&cgroup_v2), Some(1500));
    let cgroup_v1 = [
        ("proc/self/cgroup", "5:cpu:/\n4:memory:/docker/1\n"),
        ("~/memory/memory.limit_in_bytes", "3000"),
        ("~/memory/memory.usage_in_bytes", "100"),
    ];
    assert_eq!(read_with_files(&cgroup_v1), Some(2900));
}
