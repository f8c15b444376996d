#![no_main]

libfuzzer_sys::fuzz_target!(|steps: &[u8]| musterpoint::store::fuzz::clients(steps.as_chunks().0));
