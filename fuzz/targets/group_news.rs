#![no_main]

libfuzzer_sys::fuzz_target!(|input: (u8, Vec<&[u8]>)| {
    musterpoint::store::fuzz::group_news(usize::from(input.0) + 1, &input.1);
});
