//! The `devheap` command.

fn main() -> std::process::ExitCode {
    env_logger::init_from_env(env_logger::Env::new().default_filter_or("warn"));
    devheap_cli::run(std::env::args_os()).code().into()
}
