//! The `tnet-engine` command.

fn main() -> std::process::ExitCode {
    tnet_engine::cli::run_command(std::env::args_os()).into()
}
