//! Keeps the checked-in header equal to what cbindgen makes of the source.

use std::{env, fs};

#[test]
fn the_header_is_current() {
    let generated = include_str!(concat!(env!("OUT_DIR"), "/batch_transport.h"));
    let header = concat!(env!("CARGO_MANIFEST_DIR"), "/include/batch_transport.h");
    if env::var_os("BT_TEST_WRITE_HEADER").is_some() {
        fs::write(header, generated).unwrap();
    }
    let is_current = fs::read_to_string(header).unwrap() == generated;
    assert!(is_current, "{header} is out of date; run ci/c --write");
}
