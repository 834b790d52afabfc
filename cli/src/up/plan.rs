//! Turns the flags of `baton up` into a checked command line for each worker.

use std::collections::BTreeSet;
use std::ffi::{OsStr, OsString};
use std::path::PathBuf;

use anyhow::{Context, anyhow, ensure};
use baton_server::Role;
use baton_worker::WorkerFlags;
use clap::parser::ValueSource;
use clap::{ArgMatches, Args as _, Command, FromArgMatches};

use super::Args;

/// What the user's flags may override. Later flags win.
const DEFAULTS: [&str; 3] = ["--host=127.0.0.1", "--port=0", "--exit-with-stdin"];
/// Flags that are about the router's port. Workers stay on loopback, and the router writes the traces.
const ROUTER_ONLY: [&str; 6] = ["host", "port", "ssl-certfile", "ssl-keyfile", "enable-trace", "otlp-traces-endpoint"];
const BOOTSTRAP_PORT: &str = "disaggregation-bootstrap-port";

pub struct WorkerPlan {
    pub role: Role,
    /// A folder or a hub name.
    pub model_path: String,
    pub flags: Vec<OsString>,
    /// The flags that name a file of settings, and their paths.
    pub files: Vec<(&'static str, PathBuf)>,
    pub spans_hosts: bool,
}

impl WorkerPlan {
    /// Its flags, as the worker will read them.
    pub fn parsed(&self) -> anyhow::Result<WorkerFlags> {
        Ok(parse(self.role, &self.flags)?.0)
    }
}

/// The workers of one role.
struct RolePlan {
    role: Role,
    workers: usize,
    flags: Vec<OsString>,
    parsed: WorkerFlags,
    first_port: u16,
    /// The ranks that each worker has on this host.
    ranks: usize,
    spans_hosts: bool,
}

impl RolePlan {
    fn new(role: Role, workers: u16, given: &[OsString], extra: Option<&str>) -> anyhow::Result<Self> {
        let extra = shlex::split(extra.unwrap_or_default());
        let extra = extra.with_context(|| format!("--{role}-args has an unclosed quote"))?;
        let mut flags: Vec<OsString> = DEFAULTS.map(Into::into).into();
        flags.extend(given.iter().cloned().chain(extra.into_iter().map(Into::into)));
        let (parsed, first_port) = parse(role, &flags)?;
        parsed.foreign.check()?;
        flags.insert(0, flag("served-model-name", &parsed.model.model_path));
        let ranks = parsed.ranks.config().map_err(|error| anyhow!("the {role} workers cannot start: {error}"))?;
        ensure!(ranks.node == 0, "`baton up` is for host 0; on the others, run `baton {role}` with --node-rank");
        let spans_hosts = ranks.nodes > 1;
        ensure!(
            !spans_hosts || workers <= 1,
            "{workers} {role} workers cannot meet their ranks at one --dist-init-addr"
        );
        Ok(Self { role, workers: workers.into(), flags, parsed, first_port, ranks: ranks.local_ranks(), spans_hosts })
    }
}

pub fn workers(args: &Args, matches: &ArgMatches) -> anyhow::Result<Vec<WorkerPlan>> {
    let mut given = given_worker_flags(matches);
    given.extend(args.model.iter().map(|model| flag("model-path", model)));
    let role_plans = [
        RolePlan::new(Role::Prefill, args.prefill, &given, args.prefill_args.as_deref())?,
        RolePlan::new(Role::Decode, args.decode, &given, args.decode_args.as_deref())?,
    ];
    let total_ranks: usize = role_plans.iter().map(|role_plan| role_plan.workers * role_plan.ranks).sum();
    let (mut plans, mut rank_offset) = (Vec::new(), 0);
    let mut bootstrap_ports = BTreeSet::new();
    for role_plan in role_plans.iter().flat_map(|role_plan| std::iter::repeat_n(role_plan, role_plan.workers)) {
        let RolePlan { role, ranks, spans_hosts, .. } = *role_plan;
        let is_copy = |other: &&RolePlan| !other.spans_hosts && other.parsed.loads_same_weights(&role_plan.parsed);
        let copies: usize = if spans_hosts { 1 } else { role_plans.iter().filter(is_copy).map(|it| it.workers).sum() };
        let packs_otherwise = |other: &RolePlan| other.workers > 0 && !other.parsed.packs_alike(&role_plan.parsed);
        let layouts = copies.min(1 + usize::from(role_plans.iter().any(packs_otherwise)));
        let seat = flag("seat", format!("{rank_offset}/{total_ranks}"));
        let assigned = [seat, flag("copies", copies.to_string()), flag("layouts", layouts.to_string())];
        let port = assign_port(role_plan.first_port, &mut bootstrap_ports)?;
        let flags = [&assigned, &role_plan.flags[..], &[flag(BOOTSTRAP_PORT, port.to_string())]].concat();
        let files = role_plan.parsed.clone().files().map(|(name, path)| (name, path.clone())).collect();
        plans.push(WorkerPlan {
            role,
            model_path: role_plan.parsed.model.model_path.clone(),
            flags,
            files,
            spans_hosts,
        });
        rank_offset += ranks;
    }
    Ok(plans)
}

/// The lowest port from `first` on that no other worker has. With 0, each worker asks the system.
fn assign_port(first: u16, taken: &mut BTreeSet<u16>) -> anyhow::Result<u16> {
    let port = (first..=u16::MAX).find(|&port| port == 0 || taken.insert(port));
    port.with_context(|| format!("--{BOOTSTRAP_PORT} {first} is too high: each worker takes the next port"))
}

/// `--name=value` as one word, so that a value that starts with a hyphen stays a value.
pub fn flag(name: &str, value: impl AsRef<OsStr>) -> OsString {
    let mut word = OsString::from(format!("--{name}="));
    word.push(value);
    word
}

/// The worker flags on the command line, but for the router's own. The environment is inherited anyway.
fn given_worker_flags(matches: &ArgMatches) -> Vec<OsString> {
    let mut flags = Vec::new();
    for arg in WorkerFlags::augment_args(Command::new("worker")).get_arguments() {
        let (id, name) = (arg.get_id().as_str(), arg.get_long().expect("worker flags have long names"));
        if matches.value_source(id) != Some(ValueSource::CommandLine) || ROUTER_ONLY.contains(&name) {
            continue;
        }
        if arg.get_action().takes_values() {
            flags.extend(matches.get_raw(id).into_iter().flatten().map(|value| flag(name, value)));
        } else {
            flags.push(format!("--{name}").into());
        }
    }
    flags
}

/// Takes the flags that hold a secret out of `flags`, and gives them as variables, which other users cannot list.
pub fn take_secrets(flags: &mut Vec<OsString>) -> Vec<(OsString, String)> {
    let (command, mut secrets) = (WorkerFlags::augment_args(Command::new("worker")), Vec::new());
    for arg in command.get_arguments().filter(|arg| arg.is_hide_env_values_set()) {
        let (Some(name), Some(variable)) = (arg.get_long(), arg.get_env()) else { continue };
        flags.retain(|word| {
            let value = word.to_str().and_then(|word| word.strip_prefix("--")?.strip_prefix(name)?.strip_prefix('='));
            secrets.extend(value.map(|value| (variable.to_owned(), value.to_owned())));
            value.is_none()
        });
    }
    secrets
}

/// Reads `flags` as the worker will, and gives their bootstrap port too, or 0.
fn parse(role: Role, flags: &[OsString]) -> anyhow::Result<(WorkerFlags, u16)> {
    let command = Command::new("worker").no_binary_name(true).args_override_self(true).disable_help_flag(true);
    let command = match role {
        Role::Prefill => baton_prefill::Args::augment_args(command),
        Role::Decode => baton_decode::Args::augment_args(command),
    };
    let refuse = |_: &str| Err::<PathBuf, _>("give --config to `baton up` itself");
    let command = command.mut_arg(baton_daemon::CONFIG, |arg| arg.value_parser(refuse));
    // After a `--`, the flags that are added later would no longer be flags.
    let flags = flags.iter().map(OsString::as_os_str).chain([OsStr::new("--exit-with-stdin")]);
    let parsed = command.try_get_matches_from(flags).and_then(|matches| {
        let port = matches.get_one(&BOOTSTRAP_PORT.replace('-', "_")).copied().unwrap_or(0);
        Ok((WorkerFlags::from_arg_matches(&matches)?, port))
    });
    parsed.map_err(|error| {
        let text = error.to_string();
        let problem = text.trim_start_matches("error: ").split("\n\n").next().unwrap_or_default().trim_end();
        anyhow!("--{role}-args: {problem}; see `baton {role} --help`")
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    fn plan(line: &str) -> anyhow::Result<Vec<WorkerPlan>> {
        let command = Args::augment_args(Command::new("up").no_binary_name(true));
        let matches = command.try_get_matches_from(shlex::split(line).unwrap()).unwrap();
        workers(&Args::from_arg_matches(&matches).unwrap(), &matches)
    }

    fn read(plan: &WorkerPlan) -> WorkerFlags {
        plan.parsed().unwrap()
    }

    fn has(plan: &WorkerPlan, flag: &str) -> bool {
        plan.flags.contains(&flag.into())
    }

    #[test]
    fn a_workers_ranks_get_consecutive_numbers_among_those_that_share_the_gpus() {
        let plans = plan("--decode 2 --tp-size 2 --prefill-args '--pp-size 2'").unwrap();
        assert!(
            plans
                .iter()
                .zip(["--seat=0/8", "--seat=4/8", "--seat=6/8"])
                .all(|(plan, rank_offset)| has(plan, rank_offset))
        );
    }

    #[test]
    fn workers_get_the_users_flags_but_not_the_routers_address() {
        for plan in plan("--host 0.0.0.0 --port 8000 --page-size 32 --log-requests").unwrap() {
            assert!(has(&plan, "--page-size=32") && has(&plan, "--log-requests"));
            assert!(read(&plan).host.is_loopback());
            assert_eq!(read(&plan).port, 0);
        }
    }

    #[test]
    fn a_vllm_command_line_reaches_workers_under_batons_names_and_with_no_secret() {
        for mut plan in plan("some/model --max-model-len 99 --max-num-seqs 3 --api-key k --ssl-certfile c").unwrap() {
            assert!(has(&plan, "--context-length=99") && has(&plan, "--max-running-requests=3"));
            assert_eq!(plan.model_path, "some/model");
            assert_eq!(take_secrets(&mut plan.flags), [("BATON_SERVER_API_KEY".into(), "k".into())]);
            assert!(!has(&plan, "--api-key=k") && !has(&plan, "--ssl-certfile=c"));
        }
    }

    #[test]
    fn each_worker_gets_a_bootstrap_port_of_its_own() {
        for (line, ports) in [
            ("", [0, 0, 0]),
            ("--disaggregation-bootstrap-port 9000", [9000, 9001, 9002]),
            ("--prefill-args '--disaggregation-bootstrap-port 9000'", [9000, 9001, 0]),
            (
                "--disaggregation-bootstrap-port 9000 --decode-args '--disaggregation-bootstrap-port 80'",
                [9000, 9001, 80],
            ),
        ] {
            let plans = plan(&format!("--prefill 2 {line}")).unwrap();
            assert_eq!(plans.iter().map(|plan| parse(plan.role, &plan.flags).unwrap().1).collect::<Vec<_>>(), ports);
        }
        let error = plan("--disaggregation-bootstrap-port 65535").err().unwrap().to_string();
        assert!(error.contains("65535 is too high"), "{error}");
    }

    #[test]
    fn a_roles_own_flags_win_and_may_name_another_model() {
        let plans = plan(r#"--model-path one --prefill-args "--model-path 'my models/two'""#).unwrap();
        assert_eq!([&plans[0].model_path, &plans[1].model_path], ["my models/two", "one"]);
        assert!(has(&plans[0], "--served-model-name=my models/two"));
    }

    #[test]
    fn a_roles_bad_flags_are_refused_by_name() {
        for (line, expected) in [
            ("--decode-args --bogus", "--decode-args: unexpected argument '--bogus'"),
            ("--prefill 0 --prefill-args '--threads many'", "--prefill-args: invalid value 'many'"),
            ("--decode-args \"'open\"", "unclosed quote"),
            ("--decode-args '--tp-size 3 --nnodes 2'", "must be a multiple of --nnodes 2"),
            ("--tp-size 2 --nnodes 2 --node-rank 1 --dist-init-addr 192.0.2.1:5000", "is for host 0"),
            ("--decode-args '--config more.yaml'", "give --config to `baton up` itself"),
            ("--gpu-memory-utilization 0.9", "give --mem-fraction-static"),
            ("--decode-args=--", "--decode-args: unexpected argument"),
        ] {
            let error = plan(line).err().expect(line).to_string();
            assert!(error.contains(expected), "{error}");
        }
    }
}
