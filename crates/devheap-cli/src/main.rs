//! The `devheap` command.

fn main() -> std::process::ExitCode {
    devheap_cli::log_to_stderr();
    devheap_cli::run(std::env::args_os()).code().into()
}
