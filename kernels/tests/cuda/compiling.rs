//! The machine code, as NVIDIA's `cuobjdump` shows it.

use std::collections::HashSet;
use std::process::Command;

use baton_kernels::{Capacity, cuda};
use baton_program::{Dtype, KvType};

use crate::common::{Model, QUANTIZATIONS, recurrent};

fn dump(option: &str, cubin: &[u8]) -> String {
    let file = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&file, cubin).unwrap();
    let output = Command::new("cuobjdump").arg(option).arg(file.path()).output().expect("cuobjdump is on PATH");
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    String::from_utf8(output.stdout).unwrap()
}

/// Whether a file has kernels, and none of them spills.
fn is_in_registers(usage: &str) -> bool {
    let kernels: Vec<_> = usage.lines().filter(|line| line.contains("REG:")).collect();
    !kernels.is_empty() && kernels.iter().all(|line| line.contains(" STACK:0 ") && line.contains(" LOCAL:0 "))
}

#[test]
fn no_kernel_of_latent_or_sparse_attention_spills_at_the_sizes_of_deepseek_v32() {
    needs_gpu!();
    let indexer = serde_json::json!({"index_n_heads": 64, "index_head_dim": 128});
    let model = Model::latent("deepseek_v32", [128, 512, 128, 64, 128], 1, baton_program::Dtype::Bf16, indexer);
    for generation in [80, 90] {
        let cubins = cuda::compile(&model.program, model.capacity, generation).unwrap();
        for wanted in ["heads", "latent", "index"] {
            let usage = dump("--dump-resource-usage", &cubins.iter().find(|(name, _)| *name == wanted).unwrap().1);
            assert!(is_in_registers(&usage), "{wanted}.cu for sm_{generation}: {usage}");
        }
    }
}

#[test]
fn no_kernel_of_the_delta_rule_or_of_hyper_connections_spills_at_the_sizes_of_glm_5_3() {
    needs_gpu!();
    let model = recurrent("glm5_next", [4096, 64, 1, 1, 32, 64], 1, [64, 64, 128, 128]);
    for generation in [80, 90] {
        let cubins = cuda::compile(&model.program, model.capacity, generation).unwrap();
        for (name, cubin) in cubins.iter().filter(|(name, _)| ["delta_rule", "streams", "tiles"].contains(name)) {
            let usage = dump("--dump-resource-usage", cubin);
            assert!(is_in_registers(&usage), "{name}.cu for sm_{generation}: {usage}");
        }
        assert!(cubins.iter().any(|(name, _)| *name == "delta_rule"));
    }
}

#[test]
fn no_kernel_for_quantized_weights_spills_and_their_products_use_tensor_cores_and_wide_copies() {
    needs_gpu!();
    // Each kind of code, and the most factors.
    let formats = QUANTIZATIONS.into_iter().filter(|it| ["Q2_K", "Q6_K", "NVFP4", "FP8 by block"].contains(&it.name));
    for (format, generation) in formats.map(Some).chain([None]).flat_map(|format| [(format, 80), (format, 90)]) {
        let cubin = cuda::compile_format(format, generation).unwrap();
        let (usage, code) = (dump("--dump-resource-usage", &cubin), dump("--dump-sass", &cubin));
        assert!(is_in_registers(&usage), "{format:?} for sm_{generation}: {usage}");
        let kernels: Vec<_> = code.split("Function : ").filter(|code| code.starts_with("matmul_")).collect();
        let is_fast = |code: &&str| ["HMMA.16816.F32.BF16", "LDGSTS.E.BYPASS.128"].iter().all(|x| code.contains(x));
        assert!(kernels.len() == 4 && kernels.iter().all(is_fast), "{format:?} for sm_{generation}");
    }
}

#[test]
fn no_kernel_for_adapters_or_cached_routes_spills_and_adapters_use_tensor_cores() {
    needs_gpu!();
    let model = Model::of_fixture("tiny-qwen3_moe", true).unwrap();
    for generation in [80, 90] {
        let cubins = cuda::compile(&model.program, model.capacity, generation).unwrap();
        for (name, cubin) in cubins.iter().filter(|(name, _)| ["adapters", "experts", "tiles"].contains(name)) {
            let usage = dump("--dump-resource-usage", cubin);
            assert!(is_in_registers(&usage), "{name}.cu for sm_{generation}: {usage}");
        }
        let code = dump("--dump-sass", &cubins.iter().find(|(name, _)| *name == "adapters").unwrap().1);
        assert_eq!(code.split("Function : ").filter(|code| code.contains("HMMA.16816.F32.BF16")).count(), 2);
    }
}

#[test]
fn no_kernel_for_8_bit_kv_spills() {
    needs_gpu!();
    let of_heads = |head_dim| Model::of("llama", [4096, 14336, 32, 8, head_dim, 128_256], 1, Dtype::Bf16, None);
    let latent = || Model::latent("deepseek_v3", [128, 512, 128, 64, 128], 1, Dtype::Bf16, serde_json::json!({}));
    let cases = [
        (of_heads(64), KvType::Fp8E4m3),
        (of_heads(128), KvType::Int8),
        (of_heads(128), KvType::Fp8E4m3),
        (of_heads(256), KvType::Int8),
        (latent(), KvType::Int8),
    ];
    for (Model { program, capacity, .. }, kv_type) in cases {
        let program = program.with_kv_type(kv_type);
        for generation in [80, 90] {
            let cubins = cuda::compile(&program, capacity, generation).unwrap();
            for (name, cubin) in
                cubins.iter().filter(|(name, _)| ["pages", "attention", "latent", "tiles"].contains(name))
            {
                let usage = dump("--dump-resource-usage", cubin);
                assert!(is_in_registers(&usage), "{name}.cu for sm_{generation}, {:?}: {usage}", program.caches[0]);
            }
        }
    }
}

#[test]
fn no_kernel_spills_on_sm_80_or_sm_90_and_attention_and_matmul_use_tensor_cores() {
    needs_gpu!();
    // Head size, heads, KV heads and page size. The odd ones need the most registers for addresses.
    let models = [(32, 8, 4, 16), (64, 9, 3, 16), (80, 32, 32, 1), (96, 32, 8, 64), (128, 32, 8, 16), (128, 28, 4, 3)];
    let mut seen = HashSet::new();
    for (head_dim, heads, kv_heads, page_tokens) in
        models.into_iter().chain([(192, 16, 2, 32), (256, 16, 8, 16), (512, 8, 2, 16)])
    {
        let model = Model::of("mixtral", [4096, 14336, heads, kv_heads, head_dim, 128_256], 2, Dtype::Bf16, None);
        let capacity = Capacity { page_tokens, ..model.capacity };
        for generation in [80, 90] {
            let cubins = cuda::compile(&model.program, capacity, generation).unwrap();
            for (name, cubin) in cubins.iter().filter(|&file| seen.insert(file.clone())) {
                let context = format!("{name}.cu for sm_{generation}, head size {head_dim}");
                let usage = dump("--dump-resource-usage", cubin);
                assert!(is_in_registers(&usage), "{context}: {usage}");
                let (prefix, instructions): (_, &[_]) = match *name {
                    "attention" => ("attend_", &["HMMA.16816.F32.BF16", "LDSM", "LDGSTS"]),
                    "matmul" | "experts" => ("matmul_", &["HMMA.16816.F32.BF16", "LDSM", "LDGSTS"]),
                    // The assembler may wait after every wgmma, and then leaves no wait that lets one run on.
                    "attention_hopper" | "matmul_hopper" => ("", &["HGMMA", "UTMALDG", "DEPBAR.LE gsb0, 0x1"]),
                    _ => continue,
                };
                let code = dump("--dump-sass", cubin);
                let kernels: Vec<_> =
                    code.split("Function : ").skip(1).filter(|code| code.starts_with(prefix)).collect();
                let is_fast = |code: &&str| instructions.iter().all(|x| code.contains(x));
                assert!(!kernels.is_empty() && kernels.iter().all(is_fast), "{context}");
            }
        }
    }
}
