fn main() -> std::process::ExitCode {
    certmine_agent::cli::main()
}
