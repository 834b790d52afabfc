//! Small checkpoints, written to temporary folders.

use std::fs;
use std::path::Path;

use baton_checkpoint::{Checkpoint, CheckpointError};
use safetensors::Dtype;
use safetensors::tensor::TensorView;
use serde_json::{Value, json};
use tempfile::TempDir;

pub const TOKENIZER: &str =
    r#"{"added_tokens": [{"id": 7, "content": "</s>"}], "model": {"vocab": {"a": 0, "<end>": 5}}}"#;

/// A tensor's name, type, shape and bytes.
pub type Stored<'a> = (&'a str, Dtype, &'a [usize], &'a [u8]);

pub const A: Stored = ("a", Dtype::BF16, &[2, 2], b"abcdefgh");
pub const B: Stored = ("b", Dtype::F32, &[1], b"ijkl");

pub fn safetensors(tensors: &[Stored]) -> Vec<u8> {
    let views = tensors
        .iter()
        .map(|&(name, dtype, shape, bytes)| (name, TensorView::new(dtype, shape.to_vec(), bytes).unwrap()));
    safetensors::serialize(views, None).unwrap()
}

/// A Llama config with these keys added.
pub fn config(extra: Value) -> String {
    let mut config = json!({"architectures": ["LlamaForCausalLM"], "hidden_size": 16, "num_attention_heads": 2});
    config.as_object_mut().unwrap().extend(extra.as_object().unwrap().clone());
    config.to_string()
}

pub struct Folder(TempDir);

impl Folder {
    /// A checkpoint that opens, with tensors [`A`] and [`B`].
    pub fn new() -> Folder {
        Folder::empty()
            .with_config(json!({}))
            .with("tokenizer.json", TOKENIZER)
            .with("model.safetensors", safetensors(&[A, B]))
    }

    pub fn empty() -> Folder {
        Folder(TempDir::new().unwrap())
    }

    pub fn with(self, file: &str, bytes: impl AsRef<[u8]>) -> Folder {
        fs::write(self.path().join(file), bytes).unwrap();
        self
    }

    pub fn with_json(self, file: &str, value: Value) -> Folder {
        self.with(file, value.to_string())
    }

    pub fn with_config(self, extra: Value) -> Folder {
        self.with("config.json", config(extra))
    }

    pub fn without(self, file: &str) -> Folder {
        fs::remove_file(self.path().join(file)).unwrap();
        self
    }

    pub fn path(&self) -> &Path {
        self.0.path()
    }

    pub fn open(&self) -> Result<Checkpoint, CheckpointError> {
        baton_checkpoint::read_config(self.path())?;
        Checkpoint::open(self.path())
    }
}
