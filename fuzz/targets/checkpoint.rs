#![no_main]

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    let _ = slabwise::fuzzing::fuzz_checkpoint(bytes);
});
