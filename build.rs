//! Records where libfabric is, as a fallback for the loader. Nothing is linked, so the build
//! needs no libfabric.

use std::env;
use std::path::Path;

fn main() {
    for variable in ["LIBFABRIC_DIR", "PKG_CONFIG_PATH"] {
        println!("cargo::rerun-if-env-changed={variable}");
    }
    let directory = match env::var("LIBFABRIC_DIR") {
        Ok(prefix) if !prefix.is_empty() => Some(library_directory(&prefix)),
        _ => pkg_config::get_variable("libfabric", "libdir").ok(),
    };
    if let Some(directory) = directory.filter(|directory| !directory.is_empty()) {
        println!("cargo::rustc-env=BUILT_LIBFABRIC_DIR={directory}");
    }
}

/// `prefix` may be an installation prefix, or the library's own directory.
fn library_directory(prefix: &str) -> String {
    ["lib", "lib64"]
        .map(|name| format!("{prefix}/{name}"))
        .into_iter()
        .find(|directory| Path::new(directory).join("libfabric.so.1").exists())
        .unwrap_or_else(|| prefix.into())
}
