//! Link options of the simulated driver.

fn main() {
    println!("cargo::rerun-if-changed=build.rs");
    if std::env::var("CARGO_CFG_TARGET_OS").is_ok_and(|os| os == "linux") {
        // Like the real driver, keep state across dlclose.
        println!("cargo::rustc-cdylib-link-arg=-Wl,-z,nodelete");
        // The library must still load after the harness has hidden one of its exports.
        println!("cargo::rustc-cdylib-link-arg=-Wl,-Bsymbolic");
    }
}
