//! Gives the shared library the name under which `install` puts it, and can generate the header.

fn main() {
    // Before 1.0, each minor version may change the ABI.
    let abi = concat!(env!("CARGO_PKG_VERSION_MAJOR"), ".", env!("CARGO_PKG_VERSION_MINOR"));
    println!("cargo::rustc-cdylib-link-arg=-Wl,-soname,libbatch_transport.so.{abi}");
    // Helper threads may outlive the last transport, so `dlclose` must leave their code mapped.
    println!("cargo::rustc-cdylib-link-arg=-Wl,-z,nodelete");
    println!("cargo::rerun-if-changed=build.rs");
    #[cfg(feature = "header")]
    generate_header();
}

#[cfg(feature = "header")]
fn generate_header() {
    println!("cargo::rerun-if-changed=src\ncargo::rerun-if-changed=cbindgen.toml");
    let config = cbindgen::Config::from_file("cbindgen.toml").expect("valid settings");
    let builder = cbindgen::Builder::new().with_config(config).with_src("src/lib.rs");
    let builder = builder.with_trailer(include_str!("src/sized.h").trim());
    let out = std::env::var("OUT_DIR").expect("set by cargo") + "/batch_transport.h";
    builder.generate().expect("source that cbindgen understands").write_to_file(out);
}
