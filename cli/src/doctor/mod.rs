//! `baton doctor`: what this machine has and what to fix, and what a model needs.

mod machine;
mod model;

use baton_models::Architecture;
use baton_program::KvType;
use baton_transfer::rdma::Port;
use baton_weight_cache::WeightCache;
use baton_worker::{QuantizationFlag, WeightCacheFlags};

use self::machine::Machine;
use crate::{client, terminal};

/// Every client, peer and RDMA link takes a descriptor or more.
const ENOUGH_OPEN_FILES: u64 = 4096;

/// A subject, and the lines about it.
type Fact = (&'static str, Vec<String>);

#[derive(clap::Args)]
pub struct Args {
    /// Also show what this model needs: a folder, a GGUF file, or a name on the Hugging Face hub. No weights are read
    #[arg(long, alias = "model", value_name = "MODEL")]
    model_path: Option<String>,
    #[command(flatten)]
    quantization: QuantizationFlag,
    /// Count the cache as a worker with this flag keeps it: auto, int8 or fp8_e4m3
    #[arg(long, value_name = "TYPE", default_value = "auto")]
    kv_cache_dtype: KvType,
    #[command(flatten)]
    weight_cache: WeightCacheFlags,
}

pub fn run(args: &Args) -> anyhow::Result<()> {
    let mut architecture = None;
    if let Some(model_path) = &args.model_path {
        let found = client::runtime()?.block_on(baton_models::locate_architecture(model_path))?;
        architecture = Some(found.quantized(args.quantization.name.as_deref())?.with_kv_type(args.kv_cache_dtype));
    }
    terminal::print(&report(&Machine::examine(args.weight_cache.config()), architecture.as_ref()))
}

fn report(machine: &Machine, architecture: Option<&Architecture>) -> String {
    let mut text = String::new();
    for (subject, lines) in facts(machine).into_iter().chain(architecture.into_iter().flat_map(model::facts)) {
        for (index, line) in lines.iter().enumerate() {
            text += &format!("{:<15}{line}\n", if index == 0 { subject } else { "" });
        }
    }
    let mut fixes = fixes(machine);
    fixes.extend(architecture.and_then(|architecture| model::shortage(architecture, machine)));
    match &fixes[..] {
        [] => text + "\nNothing to fix.\n",
        fixes => text + "\nTo fix:\n" + &fixes.iter().map(|fix| format!("- {fix}\n")).collect::<String>(),
    }
}

fn facts(machine: &Machine) -> Vec<Fact> {
    let kernels: Vec<String> = machine.kernels.iter().rev().map(ToString::to_string).collect();
    let mut memory = vec![machine.memory.map_or("unknown".into(), |memory| {
        format!("{}, of which {} is available", size(memory.total as u64), size(memory.available as u64))
    })];
    let container = machine.memory.and_then(|memory| memory.container);
    memory.extend(container.map(|limit| format!("the container may use {}", size(limit as u64))));
    let library = if machine.has_libibverbs { "installed" } else { "not installed" };
    let mut rdma = vec![match &machine.rdma {
        Ok(ports) => format!("pages can travel over {}", ports.join(" and ")),
        Err(why) => format!("not used, so pages travel over TCP: {why}"),
    }];
    // Without the feature, the line above has said so.
    let build = if machine.has_rdma_feature { "this build has the `rdma` feature; " } else { "" };
    rdma.push(format!("{build}libibverbs is {library}"));
    rdma.extend(machine.ports.iter().flat_map(describe));
    vec![
        ("CPU", vec![machine.cpu.clone(), format!("kernels, fastest first: {}", kernels.join(", "))]),
        ("Memory", memory),
        ("Weight cache", vec![machine.weight_cache.as_ref().map_or("not used".into(), describe_cache)]),
        ("GPU", machine.gpus.clone().unwrap_or_else(|why| vec![format!("not used: {why}")])),
        ("RDMA", rdma),
        ("Locked memory", vec![machine.locked_memory.map_or("unlimited".into(), size)]),
        ("Open files", vec![machine.open_files.map_or("unlimited".into(), |limit| limit.to_string())]),
    ]
}

fn describe_cache((cache, used): &(WeightCache, u64)) -> String {
    format!("{} of at most {}, in {:?}", size(*used), size(cache.limit), cache.folder)
}

fn describe(port: &Port) -> Vec<String> {
    let state = if port.is_active { "active" } else { "down" };
    let network = if port.is_infiniband { "InfiniBand" } else { "Ethernet" };
    let gids = port.gids.iter().map(|gid| format!("  {gid}"));
    [format!("{port}: {state}, {network}, {} Gb/s", port.gbps)].into_iter().chain(gids).collect()
}

/// Only what keeps Baton from using something that the machine has.
fn fixes(machine: &Machine) -> Vec<String> {
    let mut fixes = Vec::new();
    if machine.kernels.len() == 1 && cfg!(target_arch = "x86_64") {
        fixes.push("The CPU shows no AVX2, so it runs the slow kernels. In a VM, pass the host's CPU through.".into());
    }
    fixes.extend(machine.kernel_obstacles.iter().map(|why| format!("The CPU has a faster path, but {why}.")));
    if let (true, Err(why)) = (machine.has_nvidia_device, &machine.gpus) {
        fixes.push(format!("There is a GPU, but {why}."));
    }
    if !machine.ports.is_empty() {
        if let Err(why) = &machine.rdma {
            fixes.push(format!("There is an RDMA device, but {why}."));
        }
        if !machine.has_libibverbs && !machine.has_rdma_feature {
            fixes.push("RDMA needs rdma-core: install it (Debian: libibverbs1 and ibverbs-providers).".into());
        }
        if let Some(limit) = machine.locked_memory {
            let how = "`ulimit -l unlimited`, Docker's `--ulimit memlock=-1` or systemd's `LimitMEMLOCK=infinity`";
            fixes.push(format!("RDMA pins the whole KV pool, and only {} may be locked: use {how}.", size(limit)));
        }
    }
    if let Some(limit) = machine.open_files.filter(|&limit| limit < ENOUGH_OPEN_FILES) {
        let how = "`ulimit -n 65536` as root, Docker's `--ulimit nofile=65536` or systemd's `LimitNOFILE=65536`";
        fixes.push(format!("Each connection takes one of only {limit} open files: use {how}."));
    }
    fixes
}

fn size(bytes: u64) -> String {
    bytesize::ByteSize(bytes).to_string()
}

#[cfg(test)]
mod tests {
    use baton_kernels::cpu::Isa;
    use baton_worker::HostMemory;

    use super::*;

    fn laptop() -> Machine {
        Machine {
            cpu: "a CPU".into(),
            kernels: vec![Isa::Portable, Isa::Avx2],
            kernel_obstacles: Vec::new(),
            memory: Some(HostMemory { total: 16 << 30, available: 3 << 29, container: None }),
            weight_cache: None,
            has_nvidia_device: false,
            gpus: Err("the driver is too old".into()),
            ports: Vec::new(),
            has_rdma_feature: false,
            has_libibverbs: false,
            rdma: Err("this build has no RDMA support".into()),
            locked_memory: Some(8 << 20),
            open_files: Some(65536),
        }
    }

    #[test]
    fn hardware_that_is_absent_needs_no_fix() {
        let report = report(&laptop(), None);
        assert!(report.contains("Memory         16.0 GiB, of which 1.5 GiB is available\n"), "{report}");
        assert_eq!(report.matches("this build").count(), 1, "{report}");
        assert!(report.ends_with("\nNothing to fix.\n"), "{report}");
    }

    #[test]
    fn a_matrix_unit_that_is_passed_over_says_why() {
        let machine = Machine { kernel_obstacles: vec!["the system does not allow AMX"], ..laptop() };
        assert_eq!(fixes(&machine), ["The CPU has a faster path, but the system does not allow AMX."]);
    }

    #[test]
    fn hardware_that_cannot_be_used_gets_every_fix_that_it_needs() {
        let (device, gids) = ("mlx5_0".into(), Vec::new());
        let port = Port {
            device,
            number: 1,
            is_adapter: true,
            is_active: true,
            is_infiniband: true,
            gbps: 400.0,
            gids,
            slot: Default::default(),
        };
        let server = Machine { has_nvidia_device: true, ports: vec![port], open_files: Some(1024), ..laptop() };
        assert!(report(&server, None).contains("mlx5_0 port 1: active, InfiniBand, 400 Gb/s\n"));
        let (fixes, causes) =
            (fixes(&server), ["too old", "no RDMA support", "rdma-core", "only 8.0 MiB", "only 1024"]);
        assert_eq!(fixes.len(), causes.len(), "{fixes:?}");
        assert!(fixes.iter().zip(causes).all(|(fix, cause)| fix.contains(cause)), "{fixes:?}");
    }

    #[test]
    fn a_model_that_outgrows_a_machine_with_no_gpu_is_something_to_fix() {
        let config = baton_checkpoint::Object::parse("config.json".as_ref(), r#"{"model_type": "llama"}"#).unwrap();
        let llama_7b = Architecture::read(config).unwrap();
        let memory = |limit| Some(HostMemory { total: 128 << 30, available: 0, container: Some(limit) });
        let with_memory = |limit| report(&Machine { memory: memory(limit), ..laptop() }, Some(&llama_7b));
        assert!(with_memory(8 << 30).contains("which allows 8.0 GiB. On hosts like this one, it would fit with"));
        assert!(with_memory(64 << 30).ends_with("Nothing to fix.\n"));
    }
}
