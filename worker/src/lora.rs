//! The flags that load LoRA adapters at the start.

use baton_server::{ModelChange, Source, check_adapter_name};

#[derive(Clone, Debug, clap::Args)]
pub(crate) struct LoraFlags {
    /// PEFT adapters to load at the start, each as NAME=FOLDER, or as a folder that is its own name
    #[arg(long, alias = "lora-modules", value_name = "ADAPTER", num_args = 1.., value_parser = parse_adapter)]
    lora_paths: Vec<(String, String)>,
}

impl LoraFlags {
    pub fn loads(&self) -> impl Iterator<Item = (&str, ModelChange)> {
        let load = |name: &String, path: &String| {
            ModelChange::LoadAdapter(name.clone(), Source { path: path.clone(), digest: None })
        };
        self.lora_paths.iter().map(move |(name, path)| (name.as_str(), load(name, path)))
    }
}

/// SGLang also takes the body of `/load_lora_adapter`.
fn parse_adapter(text: &str) -> Result<(String, String), String> {
    let body: serde_json::Value = serde_json::from_str(text).unwrap_or_default();
    let named = body["lora_name"].as_str().zip(body["lora_path"].as_str());
    let (name, path) = named.or_else(|| text.split_once('=')).unwrap_or((text, text));
    check_adapter_name("its name", name).map_err(|why| format!("{why}; write NAME=FOLDER"))?;
    Ok((name.to_owned(), path.to_owned()))
}
