//! The `devheap` command.

use std::io::Write;

fn main() -> std::process::ExitCode {
    env_logger::Builder::from_env(env_logger::Env::new().default_filter_or("warn"))
        // A message may quote a driver.
        .format(|out, record| {
            writeln!(out, "[{} {}] {}", record.level(), record.target(), devheap_cli::escaped(record.args()))
        })
        .init();
    devheap_cli::run(std::env::args_os()).code().into()
}
