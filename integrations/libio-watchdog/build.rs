fn main() {
    // Programs that were linked against the original ask the loader for this name.
    println!("cargo::rustc-cdylib-link-arg=-Wl,-soname,libio-watchdog.so.1");
}
