#![no_main]

libfuzzer_sys::fuzz_target!(|input: ([u8; 6], u8, &[u8])| {
    musterpoint::store::fuzz::replies(&input.0, input.1.into(), input.2);
});
