#![no_main]

use std::sync::LazyLock;

static EXTENSION: LazyLock<String> = LazyLock::new(|| std::env::var("EXTENSION").unwrap_or("nii".into()));

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    let _ = slabwise::fuzzing::fuzz_file(&EXTENSION, bytes);
});
