//! Quantized checkpoints: their weights, sizes and fingerprints, and what is refused.

mod fuzz;

use std::collections::{BTreeMap, HashSet};

use baton_checkpoint::{CheckpointError, read_config};
use baton_fixtures::{committed, fixture};
use baton_models::{Architecture, Model};
use baton_program::{Dtype, Program, Tensor, WeightError, WeightFormat};
use serde_json::{Value, json};

use crate::{architecture, assert_refused, config_in, with};

fn formats() -> Vec<String> {
    let folders = std::fs::read_dir(committed("quantized")).unwrap();
    let mut names = Vec::from_iter(folders.map(|entry| entry.unwrap().file_name().into_string().unwrap()));
    names.sort();
    names
}

fn open(format: &str) -> Model {
    Model::open(&fixture(&format!("quantized/{format}"))).unwrap()
}

/// A checkpoint in memory, for a test to alter.
#[derive(Clone)]
struct Files {
    config: Value,
    header: Value,
    data: Vec<u8>,
}

impl Files {
    fn of(format: &str) -> Self {
        let folder = fixture(&format!("quantized/{format}"));
        let file = std::fs::read(folder.join("model.safetensors")).unwrap();
        let (length, rest) = file.split_first_chunk().unwrap();
        let (header, data) = rest.split_at(u64::from_le_bytes(*length) as usize);
        let config = read_config(&folder).unwrap().fields().clone().into();
        Self { config, header: serde_json::from_slice(header).unwrap(), data: data.to_vec() }
    }

    /// Sets the option at this JSON pointer in `quantization_config`.
    fn set(mut self, pointer: &str, value: Value) -> Self {
        *pointer.split('/').fold(&mut self.config["quantization_config"], |inner, key| &mut inner[key]) = value;
        self
    }

    /// Overwrites the start of a tensor of the first layer's `o_proj`.
    fn overwrite(mut self, part: &str, bytes: &[u8]) -> Self {
        let start = self.header[format!("{O_PROJ}.{part}")]["data_offsets"][0].as_u64().unwrap() as usize;
        self.data[start..][..bytes.len()].copy_from_slice(bytes);
        self
    }

    /// Renames one.
    fn rename(mut self, part: &str, to: &str) -> Self {
        self.header[to] = self.header.as_object_mut().unwrap().remove(&format!("{O_PROJ}.{part}")).unwrap();
        self
    }

    fn weights(&self) -> Vec<u8> {
        let header = self.header.to_string();
        [&(header.len() as u64).to_le_bytes(), header.as_bytes(), &self.data].concat()
    }

    fn open(&self) -> Result<Model, CheckpointError> {
        open_files(&self.config, &self.weights())
    }
}

const O_PROJ: &str = "model.layers.0.self_attn.o_proj";

fn open_files(config: &Value, weights: &[u8]) -> Result<Model, CheckpointError> {
    let folder = tempfile::tempdir().unwrap();
    std::fs::write(folder.path().join("config.json"), config.to_string()).unwrap();
    std::fs::write(folder.path().join("model.safetensors"), weights).unwrap();
    Model::open(folder.path())
}

/// Reads each part of each matrix as a back end would, and gives its bytes in memory.
fn load(model: &Model) -> Result<usize, WeightError> {
    let bytes = |part: &Tensor| {
        assert_eq!(part.slice(part.rows() - 1..part.rows()).values().count(), part.columns());
        part.rows() * part.format().quantization().map_or(2 * part.columns(), |it| it.row_bytes(part.columns()))
    };
    let program = model.architecture().whole();
    let matrices = program.load_matrices(model.checkpoint(), |spec, parts| {
        assert!(parts.iter().all(|part| part.columns() == spec.inputs));
        Ok(parts.iter().map(bytes).sum::<usize>())
    });
    Ok(matrices?.iter().sum::<usize>() + 4 * program.load_vectors(model.checkpoint())?.concat().len())
}

#[test]
fn every_format_gives_exactly_the_weights_that_its_own_package_does() {
    for format in formats() {
        let (model, mut bytes) = (open(&format), Vec::new());
        for (name, shape) in BTreeMap::from_iter(model.architecture().whole().tensors()) {
            let tensor = model.checkpoint().map(name, &shape).unwrap();
            // In these checkpoints only widened weights are f16.
            if matches!(tensor.format(), WeightFormat::Quantized(_) | WeightFormat::Float(Dtype::F16)) {
                assert_eq!(tensor.format().quantization().is_none(), format == "gptq-act-order");
                bytes.extend(tensor.values().flat_map(|weight| (weight + 0.0).to_le_bytes()));
            }
        }
        let reference = std::fs::read(committed(&format!("quantized/{format}/reference.json"))).unwrap();
        let expected = &serde_json::from_slice::<Value>(&reference).unwrap()["weights_crc32"];
        assert!(!bytes.is_empty() && *expected == crc_fast::crc32_iso_hdlc(&bytes), "{format}");
    }
}

/// The fingerprint names only a quantizer and its revision. So which matrices it takes, and the codes that it gives them,
/// may change only with that revision.
#[test]
fn each_quantizer_gives_its_recorded_weights() {
    let crcs = ["int8", "int4", "fp8"].map(|name| {
        let model = Model::open(&fixture("tiny-glm5_next")).unwrap().quantized(Some(name)).unwrap();
        let values = |_: &_, parts: &[Tensor]| {
            Ok::<_, WeightError>(Vec::from_iter(parts.iter().flat_map(|part| part.bytes_as(Dtype::F32))))
        };
        let matrices = model.architecture().whole().load_matrices(model.checkpoint(), values).unwrap();
        crc_fast::crc32_iso_hdlc(&matrices.concat())
    });
    assert_eq!(crcs, [2_692_426_230, 2_503_070_698, 589_819_573]);
}

#[test]
fn the_bytes_of_the_weights_are_exact_from_a_checkpoint_and_close_from_its_config() {
    for format in formats() {
        let model = open(&format);
        let exact = model.architecture().whole().weight_bytes();
        assert_eq!(exact, load(&model).unwrap(), "{format}");
        let config = read_config(&committed(&format!("quantized/{format}"))).unwrap();
        let ratio = Architecture::read(config).unwrap().whole().weight_bytes() as f64 / exact as f64;
        assert!((0.95..1.1).contains(&ratio), "{format} is estimated at {ratio} of its size");
    }
}

#[test]
fn full_size_models_take_the_bytes_of_their_published_files() {
    let gigabytes = |config| architecture(&config).unwrap().whole().weight_bytes() as f64 / 1e9;
    let fp8 =
        json!({"quant_method": "fp8", "fmt": "e4m3", "activation_scheme": "dynamic", "weight_block_size": [128, 128]});
    // One byte for each of 671 billion parameters. In memory each row has its own copy of a block's scale.
    let deepseek = gigabytes(json!({"model_type": "deepseek_v3", "quantization_config": fp8}));
    assert!((671.0..671.0 * 1.04).contains(&deepseek), "{deepseek}");
    // OpenAI gives 60.8 GiB for gpt-oss-120b.
    let gpt_oss = gigabytes(json!({"model_type": "gpt_oss", "quantization_config": {"quant_method": "mxfp4"}}));
    assert!((gpt_oss / 65.3 - 1.0).abs() < 0.01, "{gpt_oss}");
}

#[test]
fn the_fingerprint_covers_the_options_that_change_weights_and_no_others() {
    let fingerprint = |files: Files| files.open().unwrap().fingerprint().unwrap();
    let gptq = || Files::of("gptq-8-v2");
    assert_eq!(fingerprint(gptq()), fingerprint(gptq().set("damp_percent", json!(0.1))));
    assert_ne!(fingerprint(gptq()), fingerprint(gptq().set("checkpoint_format", json!("gptq"))));
    // Blocks of 65 outputs have as many scales as blocks of 64 do.
    let fp8 = || Files::of("fp8-block");
    assert_ne!(fingerprint(fp8()), fingerprint(fp8().set("weight_block_size", json!([65, 64]))));
    assert_eq!(HashSet::<String>::from_iter(formats().iter().map(|it| open(it).fingerprint().unwrap())).len(), 16);
}

#[test]
fn a_block_that_no_kernel_takes_is_widened_to_the_same_weights() {
    // A matrix of 64 inputs has one block of 64, or of 65. One of 128 has two of either.
    let [usual, odd] = [64, 65].map(|inputs| Files::of("fp8-block").set("weight_block_size", json!([64, inputs])));
    let [usual, odd] = [usual, odd].map(|files| {
        let model = files.open().unwrap();
        model.checkpoint().map(&format!("{O_PROJ}.weight"), &[128, 128]).unwrap().dequantized(Dtype::Bf16)
    });
    let differing = usual.values().zip(odd.values()).enumerate().filter(|(_, (usual, odd))| usual != odd);
    assert_eq!(HashSet::from_iter(differing.map(|(at, _)| at % 128)), HashSet::<_>::from([64]));
}

#[test]
fn the_flag_may_only_confirm_the_method_of_a_quantized_checkpoint() {
    for (format, name) in [("fp8-block", "fp8"), ("awq", "awq_marlin"), ("modelopt-nvfp4", "modelopt_fp4")] {
        let whole = |model: &Model| -> Program { model.architecture().whole().clone() };
        let (plain, flagged) = (open(format), open(format).quantized(Some(name)).unwrap());
        assert!(whole(&plain) == whole(&flagged) && plain.fingerprint().unwrap() == flagged.fingerprint().unwrap());
        assert_refused(open(format).quantized(Some("int4")), "quantized already");
    }
    assert_refused(open("awq").quantized(Some("gptq")), "quantized already, as awq");
}

#[test]
fn an_unknown_method_or_option_is_refused_by_name_from_the_config_alone() {
    const WEIGHTS: &str = "config_groups/group_0/weights";
    for (format, pointer, value, expected) in [
        ("awq", "quant_method", json!("bitsandbytes"), "\"bitsandbytes\" quantization"),
        ("awq", "version", json!("gemv"), "version \"gemv\""),
        ("awq", "zero_point", json!(false), "zero_point false"),
        ("awq", "group_size", json!(0), "group_size has 0"),
        ("gptq-4", "bits", json!(3), "bits 3"),
        ("gptq-4", "checkpoint_format", json!("marlin"), "checkpoint_format \"marlin\""),
        ("gptq-4", "rotation", json!("hadamard"), "the option \"rotation\""),
        ("gptq-4", "dynamic", json!({"+:.*": {"adapter": 1}}), "the option \"adapter\""),
        ("fp8-block", "fmt", json!("e5m2"), "fmt \"e5m2\""),
        ("fp8-block", "weight_block_size", json!([1_u64 << 40, 128]), "weight_block_size has"),
        ("ct-w4a16", "format", json!("marlin-24"), "format \"marlin-24\""),
        ("ct-w4a16", "transform_config", json!({"config_groups": 1}), "the option \"transform_config\""),
        ("ct-w4a16", "sparsity_config", json!({"format": "sparse-24-bitmask"}), "sparse-24-bitmask"),
        ("ct-w4a16", &format!("{WEIGHTS}/num_bits"), json!(5), "num_bits 5"),
        ("ct-w4a16", &format!("{WEIGHTS}/strategy"), json!("token"), "strategy \"token\""),
        ("ct-nvfp4", &format!("{WEIGHTS}/group_size"), json!(64), "FP4 with another group_size"),
        ("modelopt-nvfp4", "quantization/quant_algo", json!("NVFP4_AWQ"), "quant_algo \"NVFP4_AWQ\""),
        ("mxfp4", "quant_method", json!("fp8"), "\"fp8\" quantization of gpt-oss"),
    ] {
        assert_refused(architecture(&Files::of(format).set(pointer, value).config), expected);
    }
    let mlx = with(config_in(&committed("tiny-qwen3")), json!({"quantization": {"group_size": 64, "bits": 4}}));
    assert_refused(architecture(&mlx), "quantization with no quant_method");
}

#[test]
fn tensors_that_are_not_what_the_config_says_are_refused_by_name() {
    let elsewhere = "other.weight";
    for (files, expected) in [
        (Files::of("awq").set("group_size", json!(64)), "scales\" is F16 [4, 96], but config.json implies"),
        (Files::of("awq").set("quant_method", json!("gptq")), "qweight\" is I32"),
        (Files::of("gptq-8-v2").set("bits", json!(4)), "qweight\" is I32"),
        (Files::of("fp8-block").set("weight_block_size", json!(null)), "weight_scale_inv\" is F32"),
        (Files::of("fp8-block").rename("weight_scale_inv", elsewhere), "F8_E4M3 for tensor model.layers.0.self_attn.o"),
        (Files::of("awq").rename("scales", elsewhere), "o_proj.scales"),
        (Files::of("ct-w4a16-zeros").rename("weight_zero_point", elsewhere), "has no zero points"),
        (Files::of("ct-nvfp4").rename("weight_global_scale", elsewhere), "has no global scale"),
        (Files::of("fp8-tensor").rename("input_scale", &format!("{O_PROJ}.pre_quant_scale")), "no place for"),
        (Files::of("fp8-tensor").rename("input_scale", "lm_head.weight_scale"), "no place for"),
        (Files::of("gptq-act-order").overwrite("g_idx", &[16, 0, 0, 0]), "names group 16, but there are 16"),
    ] {
        assert_refused(files.open(), expected);
    }
    let Files { config, .. } = &Files::of("fp8-tensor");
    let unlabelled = with(config.clone(), json!({"quantization_config": null}));
    assert_refused(open_files(&unlabelled, &Files::of("fp8-tensor").weights()), "F8_E4M3 for tensor");
}

#[test]
fn a_files_text_reaches_an_error_only_as_one_short_line() {
    let text = json!(format!("\u{1b}[2J\u{9b}\n{}", "a".repeat(100_000)));
    let mut bad_type = Files::of("awq");
    bad_type.header["lm_head.weight"]["dtype"] = text.clone();
    for files in [bad_type, Files::of("awq").set("version", text.clone()), Files::of("awq").set("group_size", text)] {
        let said = files.open().unwrap_err().to_string();
        assert!(said.len() < 5000 && !said.contains(char::is_control), "{said:?}");
    }
}

#[test]
fn a_code_or_a_scale_that_is_no_number_is_refused_by_its_tensors_name() {
    let refusal = |format, part, bytes: &[u8]| {
        let model = Files::of(format).overwrite(part, bytes).open().unwrap();
        let read = |_: &_, parts: &[Tensor]| Ok::<_, WeightError>(parts.iter().flat_map(Tensor::values).count());
        model.architecture().whole().load_matrices(model.checkpoint(), read).unwrap_err().0
    };
    for (format, part, byte) in
        [("fp8-block", "weight", 0xff), ("ct-nvfp4", "weight_scale", 0x7f), ("ct-nvfp4", "weight_scale", 0xb8)]
    {
        let said = refusal(format, part, &[byte]);
        assert!(said.contains(&format!("\"{O_PROJ}.{part}\"")), "{said}");
    }
    for (format, part, bytes) in [
        ("fp8-block", "weight_scale_inv", &f32::INFINITY.to_le_bytes()[..]),
        ("awq", "scales", &[0, 0x7e]),
        ("gptq-act-order", "scales", &[0, 0x7e]),
        ("ct-mxfp4", "weight_scale", &[0xff]),
        ("ct-nvfp4", "weight_global_scale", &[0; 4]),
        ("modelopt-nvfp4", "weight_scale_2", &f32::NAN.to_le_bytes()),
    ] {
        let expected = format!("tensor {O_PROJ}.weight has a weight or a scale that is not finite");
        assert_eq!(refusal(format, part, bytes), expected, "{format}");
    }
    // Its zero points are stored less one, so under this label they are not in the middle.
    let mislabelled = Files::of("gptq-4").set("checkpoint_format", json!("gptq_v2")).open().unwrap();
    assert!(load(&mislabelled).unwrap_err().to_string().contains("qzeros\" has zero points off the middle"));
}
