//! Each family and format in [`list`] agrees with transformers, keeps the bits and the fingerprint that are recorded for
//! it, and gives the same bits on every path.

mod checkpoints;
mod gguf;
pub mod list;
pub mod paths;

use std::path::{Path, PathBuf};

use baton_fixtures::committed;
use serde_json::json;

use self::list::{for_each_family, for_each_format};
use crate::gpu::say;
use crate::harness::{Api, Process, bits, fixture, prompt, read_json, sampled};
use crate::reference::{Cases, check_checkpoint};

async fn agreeing_cluster(model: &Path) -> Process {
    let cluster = Process::serving("up", model, "--disaggregation-min-tokens 1").await;
    check_checkpoint(&cluster, model, Cases::All).await;
    cluster
}

/// Stored pages are found by the fingerprint and the numerics, so the bits may change only with the numerics' name.
async fn assert_recorded_bits(cluster: &Api, name: &str) {
    let reply = cluster.generate(&sampled(&prompt(0, 100), 8)).await;
    let format = &cluster.worker_api("decode").await.workers().await[0]["format"];
    let found = json!({"weights": format["weights"], "logprobs": reply["meta_info"]["output_token_logprobs"]});
    let path = committed(&format!("bits/{}/{name}.json", format["numerics"].as_str().unwrap()));
    if !path.exists() {
        assert!(std::env::var_os("BATON_TEST_RECORD").is_some(), "set BATON_TEST_RECORD=1 to write {}", path.display());
        std::fs::create_dir_all(path.parent().unwrap()).unwrap();
        std::fs::write(&path, format!("{found}\n")).unwrap();
    }
    assert!(found == read_json(&path), "{name} gives {found}");
}

macro_rules! tests {
    ($family:ident, $name:literal) => {
        mod $family {
            use super::*;

            #[tokio::test]
            async fn agrees_with_transformers_and_has_its_recorded_bits() {
                assert_recorded_bits(&*agreeing_cluster(&fixture($name)).await, $name).await;
            }

            #[tokio::test]
            async fn has_the_same_bits_on_every_path() {
                paths::check(&fixture($name), "").await;
            }
        }
    };
}

for_each_family!(tests);
for_each_format!(tests);

/// Three ranks share four query heads unevenly, and at least two of them hold the same KV head.
#[tokio::test]
async fn three_ranks_in_two_stages_give_the_bits_of_one() {
    for name in ["llama3", "qwen2", "qwen3", "mistral-swa", "gemma3", "granite", "olmo2", "smollm3"] {
        let (model, request) = (fixture(&format!("tiny-{name}")), sampled(&prompt(0, 100), 8));
        let ask = async |flags| bits(&Process::serving("decode", &model, flags).await.generate(&request).await);
        let (split, whole) = tokio::join!(ask("--tp-size 3 --pp-size 2"), ask(""));
        assert_eq!(split, whole, "{name}");
    }
}

/// `BATON_TEST_CHECKPOINTS` names a folder of checkpoints that were made in some other way. Each has a `reference.json`,
/// and is named as its family's fixture is, without the `tiny-`.
#[tokio::test]
async fn further_checkpoints_agree_with_transformers() {
    let Some(folder) = std::env::var_os("BATON_TEST_CHECKPOINTS").map(PathBuf::from) else {
        return say("SKIPPED further checkpoints: BATON_TEST_CHECKPOINTS names no folder of them");
    };
    let mut listed = Vec::new();
    macro_rules! list {
        ($family:ident, $name:literal) => {
            listed.extend($name.strip_prefix("tiny-").map(|name| folder.join(name)))
        };
    }
    for_each_family!(list);
    let (known, unknown): (Vec<_>, Vec<_>) =
        std::fs::read_dir(&folder).unwrap().map(|entry| entry.unwrap().path()).partition(|it| listed.contains(it));
    unknown.iter().for_each(|model| say(&format!("SKIPPED {}: no family has that name", model.display())));
    assert!(!known.is_empty(), "{} has no checkpoint of a listed family", folder.display());
    for model in known {
        print!("{}: ", model.display());
        agreeing_cluster(&model).await;
    }
}
