//! Keeps the library mapped after `dlclose`.

fn main() {
    // NCCL unloads a plugin with its last communicator, and before v11 never tells it to stop its threads.
    println!("cargo::rustc-link-arg-cdylib=-Wl,-z,nodelete");
    println!("cargo::rerun-if-changed=build.rs");
}
