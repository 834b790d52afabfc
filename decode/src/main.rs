//! `baton-decode`.

fn main() -> std::process::ExitCode {
    baton_decode::run(baton_worker::parse_with_config())
}
