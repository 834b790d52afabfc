//! GGUF files, served as they are.

use baton_fixtures::Gguf;
use serde_json::json;
use tempfile::tempdir;

use super::paths;
use crate::harness::{Process, baton, bits, eventually, fixture, prompt, sampled, with};
use crate::hints_rig::{TestNamespace, control, held, hinted, served};
use crate::reference::{Cases, check_checkpoint};

#[tokio::test]
async fn a_16_bit_file_gives_the_bits_and_the_text_of_its_safetensors() {
    let folder = tempdir().unwrap();
    for name in ["tiny-llama3", "tiny-deepseek_v32", "tiny-gemma4_moe", "tiny-granitemoe"] {
        let (file, source) = (Gguf::converted(name).write(folder.path(), &format!("{name}.gguf")), fixture(name));
        let (converted, source) =
            tokio::join!(Process::serving("decode", &file, ""), Process::serving("decode", &source, ""));
        let request = with(sampled(&prompt(0, 100), 8), json!({"logprob_start_len": 0}));
        assert_eq!(bits(&converted.generate(&request).await), bits(&source.generate(&request).await), "{name}");

        let messages = json!([{"role": "user", "content": "Héllo, the  42 <|im_end|> 🦀"}]);
        let chat = json!({"messages": messages, "max_tokens": 4, "seed": 1, "ignore_eos": true, "logprobs": true});
        let reply = converted.ask("/v1/chat/completions", &chat).await;
        assert_eq!(reply["choices"], source.ask("/v1/chat/completions", &chat).await["choices"], "{name}");
        assert_eq!(reply["model"], file.to_str().unwrap());
    }
}

/// A file has the exponentials of a recurrent layer's rates, so those cannot come back with the same bits.
#[tokio::test]
async fn a_split_file_with_recurrent_layers_agrees_with_transformers() {
    for name in ["tiny-qwen3_5", "tiny-kimi_linear"] {
        let folder = tempdir().unwrap();
        Gguf::converted(name).split("model", 3).iter().for_each(|(name, part)| _ = part.write(folder.path(), name));
        let cluster = Process::serving("up", folder.path(), "--disaggregation-min-tokens 1").await;
        check_checkpoint(&cluster, &fixture(name), Cases::All).await;
    }
}

/// The Llama is wide enough for every type. The others have stacked experts, a matrix for each head, and moved columns.
macro_rules! same_bits {
    ($($test:ident: $name:literal),*) => {$(
        #[tokio::test]
        async fn $test() {
            let folder = tempdir().unwrap();
            paths::check(&Gguf::converted($name).quantized(0).write(folder.path(), "model.gguf"), "").await;
        }
    )*};
}

same_bits!(
    every_type_has_the_same_bits_on_every_path: "tiny-llama3",
    quantized_latent_attention_has_the_same_bits_on_every_path: "tiny-deepseek_v32",
    quantized_recurrent_layers_have_the_same_bits_on_every_path: "tiny-qwen3_5_moe"
);

#[tokio::test]
async fn files_that_differ_only_in_a_type_share_no_page() {
    let (folder, store) = (tempdir().unwrap(), tempdir().unwrap());
    let l3 = format!("--hicache-storage '{}' --hicache-storage-prefetch-policy wait_complete", store.path().display());
    let mut file = Gguf::converted("tiny-llama3").quantized(0);
    let own = file.write(folder.path(), "own.gguf");
    // Q4_0 and IQ4_NL have blocks of the same size.
    file.tensors.iter_mut().find(|tensor| tensor.kind == 2).unwrap().kind = 20;
    let other = file.write(folder.path(), "other.gguf");
    let (first, twin, prefill, other) = tokio::join!(
        Process::serving("decode", &own, &l3),
        Process::serving("decode", &own, &l3),
        Process::serving("prefill", &own, "--served-model-name m"),
        async { Process::serving("decode", &other, &format!("{l3} --served-model-name m")).await },
    );
    let (space, document) = (TestNamespace("tenant-A", ""), prompt(5, 100));
    let body = space.body(&document);
    first.generate(&body).await;
    eventually("L3 has the prompt", async || held(&twin, &body).await[2] == 96).await;
    let reply = other.generate(&hinted(&body, &control(&first).await, &space.default_ids(&document))).await;
    assert_eq!(served(&reply), [0; 4]);
    let router = Process::router(&[&prefill], &[&other]).await;
    assert_eq!(router.generate(&sampled(&prompt(6, 100), 2)).await["meta_info"]["transferred_tokens"], 0);
}

#[test]
fn doctor_counts_a_files_weights_as_they_are_stored() {
    let (folder, file) = (tempdir().unwrap(), Gguf::converted("tiny-llama3"));
    for (file, size) in [(file.clone(), "3.3 MiB"), (file.quantized(0), "1.1 MiB")] {
        let output = baton("doctor --model-path").arg(file.write(folder.path(), "model.gguf")).output().unwrap();
        let report = String::from_utf8(output.stdout).unwrap();
        assert!(report.contains(&format!("Weights        {size} in each worker")), "{report}");
    }
}
