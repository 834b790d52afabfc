//! Grammars on the tests' tokenizer, in this process.

mod drafts;
mod keywords;
mod schemas;

use std::sync::LazyLock;

use baton_request::{ModelCard, TokenId};
use rand::Rng;
use rand::rngs::SmallRng;
use rand::seq::IndexedRandom;
use serde_json::{Value, json};

use super::compiler::Compiler;
use super::matcher::{Matcher, allows};
use super::{Constraints, OutputFormat};
use crate::model::Model;

const EOS: TokenId = 2;
const VOCAB_SIZE: TokenId = 320;

static MODEL: LazyLock<Model> = LazyLock::new(|| Model::new(card().into()).unwrap());
static COMPILER: LazyLock<Compiler> = LazyLock::new(|| Compiler::new(card()).unwrap());

/// The fixtures' tokenizer, in which some tokens have been replaced by ones that span several parts of JSON.
fn card() -> ModelCard {
    let mut tokenizer: Value =
        serde_json::from_str(include_str!("../../../../fixtures/common/tokenizer.json")).unwrap();
    let merges = ["\" :", "\" ,", "\" }", "Ġ \"", "} ,", "{ \"", "] ,", "n a", "m e", "na me", "Ċ Ġ", "Ġ Ġ"];
    let vocabulary = tokenizer["model"]["vocab"].as_object_mut().unwrap();
    for (id, merge) in (300..).zip(merges) {
        vocabulary.remove(&format!("<{id}>"));
        vocabulary.insert(merge.replace(' ', ""), id.into());
    }
    tokenizer["model"]["merges"] = json!(merges);
    let tokenizer = tokenizer.to_string();
    let card = json!({
        "name": "tiny", "tokenizer": tokenizer, "special_tokens": {}, "eos_ids": [EOS], "vocab_size": VOCAB_SIZE,
        "context_length": 2048, "sampling": {},
    });
    serde_json::from_value(card).unwrap()
}

fn encode(text: &str) -> Vec<TokenId> {
    MODEL.encode(text, false).unwrap()
}

fn json_format(schema: &Value) -> (&'static str, OutputFormat) {
    ("json_schema", OutputFormat::Json(schema.as_object().unwrap().clone()))
}

fn compile(constraints: &Constraints) -> Result<Matcher, String> {
    COMPILER.compile(&constraints.grammar().map_err(|failure| failure.to_string())?.unwrap().lark)
}

fn compile_schema(schema: &Value) -> Result<Matcher, String> {
    compile(&Constraints { format: Some(&json_format(schema)), ..Constraints::default() })
}

/// Whether the grammar of `schema` allows `text` as a whole answer.
fn accepts(schema: &Value, text: &str) -> Result<bool, String> {
    let mut matcher = compile_schema(schema)?;
    Ok(matcher.advance(&encode(text)).is_ok() && allows(matcher.allowed(), EOS))
}

#[track_caller]
fn check(schema: Value, allowed: &[&str], barred: &[&str]) {
    for (texts, expected) in [(allowed, true), (barred, false)] {
        texts.iter().for_each(|text| assert_eq!(accepts(&schema, text), Ok(expected), "{text} under {schema}"));
    }
}

/// Mostly an allowed token that can end a value, so that answers move on.
fn random_token(mask: &[u32], random: &mut SmallRng) -> TokenId {
    let allowed: Vec<TokenId> = (0..VOCAB_SIZE).filter(|&id| allows(mask, id)).collect();
    let is_mark = |id: &TokenId| MODEL.vocabulary.text(*id).contains(['"', ',', '{', '}', '[', ']', '.']);
    let marks: Vec<TokenId> = allowed.iter().copied().filter(is_mark).collect();
    *(if marks.is_empty() || random.random_bool(0.6) { allowed } else { marks }).choose(random).unwrap()
}
