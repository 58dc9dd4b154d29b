//! The embedded PTX of the kernels, which the driver compiles for each GPU and caches.

use std::{ffi::CString, sync::LazyLock};

use crate::backend::Precision;

/// One PTX module for each target and precision, written by kernels/generate_ptx.py.
pub const COMPRESSED_PTX: &[u8] = include_bytes!("kernels/kernels.ptx.zst");
const ENTRY_PREFIX: &str = ".visible .entry ";

static PTX: LazyLock<String> = LazyLock::new(|| {
    let bytes = zstd::decode_all(COMPRESSED_PTX).expect("the embedded file is valid Zstandard");
    String::from_utf8(bytes).expect("PTX is ASCII")
});

/// Returns a module that contains only the function `name`, so that the driver compiles no other.
pub fn extract_kernel(name: &str, capability: u32, precision: Precision) -> CString {
    // Code for sm_90a runs only on that architecture, and code for the others also on later ones.
    let target = match capability {
        90 if precision != Precision::F32 => ".target sm_90a\n",
        80.. => ".target sm_80\n",
        _ => ".target sm_75\n",
    };
    let signature = format!("{name}(");
    let module = PTX.split('\0').find_map(|module| {
        let mut parts = module.split(ENTRY_PREFIX);
        let header = parts.next().filter(|header| header.contains(target))?;
        parts
            .find(|entry| entry.starts_with(&signature))
            .map(|entry| [header, ENTRY_PREFIX, entry].concat())
    });
    CString::new(module.expect("kernels.cu defines every kernel that is launched"))
        .expect("the modules were split at NUL bytes")
}
