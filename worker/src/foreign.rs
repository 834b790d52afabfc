//! SGLang's and vLLM's launch flags that Baton lacks. Each is answered by name, so that a launch script needs no guesswork.

use anyhow::bail;
use clap::{Arg, ArgAction, ArgMatches, Command};

#[derive(Clone, Copy, Debug)]
enum Support {
    /// Baton always does what the flag asks for.
    AlwaysOn,
    /// Leaving it out changes no answer, for this reason.
    Ignored(&'static str),
    /// Ignoring it would change answers or falsify a measurement, for this reason.
    Refused(&'static str),
}
use Support::{AlwaysOn, Ignored, Refused};

/// Flags with the same support. A name that ends in `=` takes a value, and one that ends in `=...` takes several.
struct FlagGroup {
    names: &'static str,
    /// Values that ask for what Baton does anyway, and so get no warning.
    harmless_values: &'static [&'static str],
    support: Support,
}

const fn group(names: &'static str, harmless_values: &'static [&'static str], support: Support) -> FlagGroup {
    FlagGroup { names, harmless_values, support }
}

const GROUPS: &[FlagGroup] = &[
    group("enable-cache-report enable-mixed-chunk enable-fp32-lm-head enable-pd-role-switch", &[], AlwaysOn),
    group("disable-custom-all-reduce skip-server-warmup disaggregation-decode-enable-radix-cache", &[], AlwaysOn),
    group("trust-remote-code", &[], Ignored("no code from a checkpoint is ever run")),
    group("dtype=", &["auto", "bfloat16"], Ignored("weights are read in the type that the checkpoint has")),
    group("load-format=", &["auto", "safetensors"], Refused("weights are read from safetensors files")),
    group("tokenizer-mode=", &["auto"], Ignored("the checkpoint's tokenizer.json is used")),
    group("tokenizer-path=", &[], Refused("the tokenizer comes from --model-path; put tokenizer.json there")),
    group("revision=", &["main"], Refused("write --model-path OWNER/NAME@REVISION")),
    group("download-dir=", &[], Refused("set HF_HUB_CACHE")),
    group("torchao-config=", &[], Refused("give --quantization int8, int4 or fp8")),
    group("dp-size= dp= data-parallel-size=", &["1"], Refused("start more workers behind `baton route`")),
    group("enable-dp-attention", &[], Refused("attention is split by heads; start more workers behind `baton route`")),
    group("enable-lora enable-memory-saver", &[], AlwaysOn),
    group(
        "max-loras-per-batch= max-loaded-loras= max-lora-rank= lora-target-modules=... lora-backend= lora-eviction-policy=",
        &[],
        Ignored("every adapter that is loaded stays in memory, and any of them may share a batch"),
    ),
    group("is-embedding enable-multimodal", &[], Refused("only text is generated, from text")),
    group("skip-tokenizer-init", &[], Ignored("token ids are taken anyway, and replies have text too")),
    group("allow-auto-truncate", &[], Refused("a prompt that does not fit gets a 400, and is never cut")),
    group("json-model-override-args=", &["{}"], Refused("change the config.json in a copy of the model")),
    group("hicache-storage-backend=", &[], Refused("give --hicache-storage a folder, redis:// or s3://")),
    group("hicache-storage-backend-extra-config=", &[], Refused("--hicache-storage takes all of L3's settings")),
    group("hicache-io-backend= hicache-mem-layout=", &[], Ignored("every tier has one layout")),
    group("disable-radix-cache", &[], Refused("the cache is always on; a request with its own cache_salt gets no hit")),
    group("max-mamba-cache-size=", &[], Ignored("--mamba-full-memory-ratio sizes the pool of recurrent states")),
    group("mamba-scheduler-strategy=", &[], Ignored("snapshots are always taken; see --mamba-track-interval")),
    group("mamba-ssm-dtype=", &["float32"], Refused("recurrent states are kept in f32")),
    group("disable-overlap-schedule", &[], Ignored("--steps-in-flight sets the overlap")),
    group("disaggregation-transfer-backend=", &[], Ignored("Baton has transports of its own; see --transport")),
    group("num-reserved-decode-tokens= schedule-conservativeness=", &[], Ignored("pages are taken as answers grow")),
    group("max-prefill-tokens=", &[], Ignored("--chunked-prefill-size bounds the prompt tokens of a step")),
    group("random-seed=", &[], Ignored("a request's own seed fixes its answer")),
    group("stream-interval=", &["1"], Ignored("tokens are sent as soon as they are ready")),
    group("decode-log-interval= log-requests-level= log-level-http=", &[], Ignored("see --log-requests and /metrics")),
    group(
        "nccl-port= enable-p2p-check enable-nccl-nvls",
        &[],
        Ignored("ranks meet by themselves, or at --dist-init-addr"),
    ),
    group("load-balance-method=", &[], Ignored("a worker has one scheduler; see --policy of `baton route`")),
    group("grammar-backend=", &["llguidance"], Ignored("grammars are compiled by llguidance")),
    group(
        "attention-backend= prefill-attention-backend= decode-attention-backend= sampling-backend= enable-torch-compile",
        &[],
        Ignored("Baton has kernels of its own"),
    ),
    group(
        "cuda-graph-max-bs= cuda-graph-max-bs-decode= cuda-graph-max-bs-prefill= piecewise-cuda-graph-max-tokens= \
         cuda-graph-bs=... cuda-graph-bs-decode=... cuda-graph-bs-prefill=... piecewise-cuda-graph-tokens=... \
         cuda-graph-backend-prefill=",
        &[],
        Ignored("graphs follow --max-running-requests and --chunked-prefill-size"),
    ),
    group(
        "speculative-num-steps=",
        &[],
        Ignored("a draft's length follows its measured gain; see --speculative-num-draft-tokens"),
    ),
    group("speculative-eagle-topk=", &["1"], Ignored("a draft is one chain of tokens")),
    group("enable-ssl-refresh", &[], AlwaysOn),
    group("ssl-keyfile-password=", &[], Refused("`openssl pkey -in KEY -out PLAIN` decrypts the key")),
    group(
        "ssl-ca-certs=",
        &[],
        Ignored("clients are not asked for certificates; `baton route` checks workers' with it"),
    ),
    // vLLM's.
    group("enable-prefix-caching enable-chunked-prefill enable-auto-tool-choice async-scheduling", &[], AlwaysOn),
    group(
        "enable-prompt-tokens-details enable-request-id-headers disable-log-requests disable-log-stats",
        &[],
        AlwaysOn,
    ),
    group("no-enable-prefix-caching", &[], Refused("a request with its own cache_salt gets no hit")),
    group("seed=", &[], Ignored("a request's own seed fixes its answer")),
    group("swap-space=", &["0"], Ignored("--hicache-size keeps pages in host memory")),
    group("distributed-executor-backend=", &["mp"], Ignored("ranks are processes; see --nnodes")),
    group("compilation-config=", &[], Ignored("Baton has kernels of its own")),
    group("uvicorn-log-level= max-log-len=", &[], Ignored("see --log-level and --log-requests")),
    group("gpu-memory-utilization=", &[], Refused("give --mem-fraction-static, which covers only weights and KV")),
    group("max-num-batched-tokens=", &[], Refused("give --chunked-prefill-size, which counts only prompt tokens")),
    group("kv-cache-memory-bytes= num-gpu-blocks-override=", &[], Refused("give --max-total-tokens, in tokens")),
    group("kv-offloading-size=", &[], Refused("give --hicache-size")),
    group("cpu-offload-gb=", &["0"], Refused("weights stay on their device; see --quantization and --tp-size")),
    group("enable-expert-parallel", &[], Refused("give --ep-size, equal to --tp-size")),
    group("master-addr= master-port=", &[], Refused("give --dist-init-addr HOST:PORT")),
    group("kv-transfer-config=", &[], Refused("run `baton prefill`, `baton decode` and `baton route`")),
    group("speculative-config=", &[], Refused("see --speculative-algorithm and --speculative-draft-model-path")),
    group("generation-config=", &["auto"], Refused("give --sampling-defaults openai")),
    group("tokenizer= hf-overrides=", &[], Refused("change the files in a copy of the model's folder")),
    group("allowed-origins=", &[], Refused("give --cors-allowed-origins")),
    group("ssl-cert-reqs=", &["0"], Refused("clients are not asked for certificates; give them keys with --tenants")),
    group(
        "scheduling-policy=",
        &["fcfs"],
        Refused("give --enable-priority-scheduling and --schedule-low-priority-values-first"),
    ),
];

/// Each flag's name, what follows it in [`FlagGroup::names`], and its group.
fn flags() -> impl Iterator<Item = (&'static str, &'static str, &'static FlagGroup)> {
    GROUPS.iter().flat_map(|group| {
        group.names.split_whitespace().map(move |word| {
            let (name, values) = word.split_at(word.find('=').unwrap_or(word.len()));
            (name, values, group)
        })
    })
}

/// Those that were given.
#[derive(Clone, Debug)]
pub struct ForeignFlags(Vec<(&'static str, Support)>);

impl ForeignFlags {
    /// Fails if any of the given flags is refused.
    pub fn check(&self) -> anyhow::Result<()> {
        let refusals = self.0.iter().filter_map(|(name, support)| match support {
            Refused(why) => Some(format!("--{name} is not supported: {why}")),
            _ => None,
        });
        match refusals.collect::<Vec<_>>().join("\n") {
            refusals if refusals.is_empty() => Ok(()),
            refusals => bail!(refusals),
        }
    }

    pub(crate) fn warn(&self) {
        for (name, support) in &self.0 {
            if let Ignored(why) = support {
                tracing::warn!("--{name} has no effect: {why}");
            }
        }
    }
}

impl clap::FromArgMatches for ForeignFlags {
    fn from_arg_matches(matches: &ArgMatches) -> Result<Self, clap::Error> {
        let given = flags().filter(|&(name, values, group)| match values {
            "" => matches.get_flag(name),
            _ => matches
                .get_many::<String>(name)
                .is_some_and(|mut all| all.any(|it| !group.harmless_values.contains(&&**it))),
        });
        Ok(Self(given.map(|(name, _, group)| (name, group.support)).collect()))
    }

    fn update_from_arg_matches(&mut self, matches: &ArgMatches) -> Result<(), clap::Error> {
        Self::from_arg_matches(matches).map(|flags| *self = flags)
    }
}

impl clap::Args for ForeignFlags {
    fn augment_args(command: Command) -> Command {
        command.args(flags().map(|(name, values, _)| {
            let arg = Arg::new(name).long(name).hide(true);
            match values {
                "" => arg.action(ArgAction::SetTrue),
                "=" => arg.allow_negative_numbers(true),
                _ => arg.num_args(1..),
            }
        }))
    }

    fn augment_args_for_update(command: Command) -> Command {
        Self::augment_args(command)
    }
}
