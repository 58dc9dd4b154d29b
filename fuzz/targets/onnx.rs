#![no_main]

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| _ = slabwise::fuzzing::onnx(bytes));
