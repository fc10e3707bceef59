use std::path::PathBuf;

/// Which build of iostall a test runs.
#[derive(Clone, Copy, Debug)]
pub enum Version {
    /// This checkout's.
    Present,
    /// The last release. Only tests in a module named `with_release` may use it: xtask builds it for those.
    Released,
}

impl Version {
    /// One of its programs or libraries.
    pub fn file(self, name: &str) -> PathBuf {
        match self {
            Self::Present => crate::built(name),
            Self::Released => {
                let dir = std::env::var_os("IOSTALL_TEST_RELEASED");
                let dir = dir.expect("the release is not built: run the tests with `cargo xtask test`");
                PathBuf::from(dir).join(format!("released-{name}"))
            }
        }
    }
}
