/// With thousands of connections, glibc's allocator took a quarter of the time.
#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

fn main() -> std::process::ExitCode {
    // Most of a connection's buffers is never written to, and costs nothing in fresh memory. So
    // what is freed goes back to the kernel at once, rather than into the next connection.
    mimalloc::option_set(mimalloc::sys::mi_option_purge_delay, 0);
    certmine_master::cli::main()
}
