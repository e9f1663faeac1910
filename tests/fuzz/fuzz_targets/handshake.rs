#![no_main]

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    stress_tests::fuzz::handshake(bytes);
});
