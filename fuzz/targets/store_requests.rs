#![no_main]

libfuzzer_sys::fuzz_target!(|input: (u8, &[u8])| {
    musterpoint::store::fuzz::requests(input.0.into(), input.1);
});
