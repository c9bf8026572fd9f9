#![no_main]

use devheap_trace_fuzz::check_history;

libfuzzer_sys::fuzz_target!(|file: &[u8]| {
    // Whatever is not a pickle goes to the CSV readers, which are slower and have their own targets.
    if matches!(file, [0x80, 0..=6, ..]) && check_history(file, None) {
        check_history(file, Some(1));
    }
});
