pub fn build() -> anyhow::Result<Vec<std::path::PathBuf>> { Ok(vec![]) }
pub fn spank(_: &str) -> anyhow::Result<std::path::PathBuf> { todo!() }
