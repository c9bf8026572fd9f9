#![no_main]

libfuzzer_sys::fuzz_target!(|file: &[u8]| {
    devheap_trace_fuzz::check_timeline(file);
});
