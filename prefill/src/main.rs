//! `baton-prefill`.

fn main() -> std::process::ExitCode {
    baton_prefill::run(baton_worker::parse_with_config())
}
