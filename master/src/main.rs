fn main() -> std::process::ExitCode {
    certmine_master::cli::main()
}
