mod ebpf;
mod packages;
mod shell;
mod toolchain;
fn main() -> anyhow::Result<()> { ebpf::rebuild() }
