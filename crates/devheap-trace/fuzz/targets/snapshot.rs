#![no_main]

libfuzzer_sys::fuzz_target!(|file: &[u8]| {
    if devheap_trace_fuzz::check_history(file, None) {
        devheap_trace_fuzz::check_history(file, Some(1));
    }
});
