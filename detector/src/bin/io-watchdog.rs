fn main() -> std::process::ExitCode {
    iostall::compat::main()
}
