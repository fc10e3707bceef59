fn main() -> std::process::ExitCode {
    iostall::cli::main()
}
