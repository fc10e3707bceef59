fn main() -> std::process::ExitCode {
    // Helper processes are this same executable, started with `iostall` as `argv[0]`.
    if std::env::args_os().next().is_some_and(|name| name == "iostall") {
        iostall::cli::main()
    } else {
        iostall::compat::main()
    }
}
