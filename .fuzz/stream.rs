#![no_main]

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| batch_transport::testing::stream::check_stream(bytes));
