//! Exists so that Cargo resolves the build-dependency in Cargo.toml.

fn main() {
    println!("cargo::rerun-if-changed=build.rs");
}
