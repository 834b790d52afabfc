//! Each family's calls and reasoning, from a request to its parsed answer.

mod constraints;
mod families;
mod histories;
mod parsing;
mod published;

use std::sync::{Arc, OnceLock};

use baton_request::{Failure, Finish, ModelCard, Scored, TokenId};
use serde_json::{Value, json};

use crate::api::chat::read_prompt;
use crate::choice::{Choice, Prompt};
use crate::fields::Fields;
use crate::grammar::{Compiler, allows};
use crate::model::Model;
use crate::text::OutputParser;

const EOS: TokenId = 2;
const PLAIN_TOKENS: usize = 320;

/// A model with a chat template, whose answers the tests write.
struct Speaker {
    model: Model,
    compiler: OnceLock<Compiler>,
}

impl Speaker {
    /// `special` are added to a tiny byte-level vocabulary.
    fn new(template: &str, special: &[&str]) -> Self {
        Self::with_card(template, special, |_| {})
    }

    fn with_card(template: &str, special: &[&str], edit: impl FnOnce(&mut ModelCard)) -> Self {
        let tokenizer = include_str!("../../../../fixtures/common/tokenizer.json");
        let mut tokenizer: Value = serde_json::from_str(tokenizer).unwrap();
        let added = tokenizer["added_tokens"].as_array_mut().unwrap();
        for (index, text) in special.iter().enumerate() {
            let mut token = added[0].clone();
            (token["id"], token["content"]) = (json!(PLAIN_TOKENS + index), json!(text));
            added.push(token);
        }
        let card = json!({
            "name": "tiny", "tokenizer": tokenizer.to_string(), "chat_template": template, "eos_ids": [EOS],
            "special_tokens": {"bos_token": "<s>", "eos_token": "</s>"}, "vocab_size": PLAIN_TOKENS + special.len(),
            "context_length": 1 << 20, "sampling": {},
        });
        let mut card: ModelCard = serde_json::from_value(card).unwrap();
        edit(&mut card);
        Self { model: Model::new(card.into()).unwrap(), compiler: OnceLock::new() }
    }

    fn ask(&self, body: &Value) -> Result<Arc<Prompt>, Failure> {
        let body = body.to_string();
        Ok(read_prompt(&mut Fields::of_body(body.as_bytes())?, &self.model, "id", None)?.into())
    }

    fn prompt(&self, body: &Value) -> Result<String, Failure> {
        self.ask(body).map(|prompt| self.text(&prompt.request.prompt))
    }

    fn text(&self, tokens: &[TokenId]) -> String {
        let bytes: Vec<u8> = tokens.iter().flat_map(|&id| self.model.vocabulary.bytes(id)).copied().collect();
        String::from_utf8_lossy(&bytes).into()
    }

    fn hear(&self, prompt: &Arc<Prompt>, tokens: &[TokenId]) -> Choice {
        let vocabulary = &self.model.vocabulary;
        let mut choice = Choice::new(0, 0, 0, Arc::clone(prompt), vocabulary);
        for &id in tokens {
            if choice.finish_reason.is_none() {
                choice.push(Scored { id, logprob: None, top: Default::default(), asked: Vec::new() }, vocabulary);
            }
        }
        choice.finish(Finish::Stop(EOS).into());
        choice
    }

    /// The reasoning, content and calls in `text`. They must be the same whole, by token and a byte at a time.
    #[track_caller]
    fn read(&self, body: &Value, text: &str) -> Value {
        let prompt = self.ask(body).unwrap();
        let mut ids = [0; 256];
        for id in 0..PLAIN_TOKENS as TokenId {
            if let &[byte] = self.model.vocabulary.bytes(id) {
                ids[usize::from(byte)] = id;
            }
        }
        let bytes: Vec<TokenId> = text.bytes().map(|byte| ids[usize::from(byte)]).collect();
        let read = parts(&self.hear(&prompt, &bytes));
        assert_eq!(parts(&self.hear(&prompt, &self.model.encode(text, false).unwrap())), read, "by token: {text}");
        let mut whole = Choice::new(0, 0, 0, Arc::clone(&prompt), &self.model.vocabulary);
        if let Some(mut parser) = OutputParser::new(&prompt.text.form) {
            parser.update(text, true);
            whole.parser = Some(parser);
            assert_eq!(parts(&whole), read, "whole: {text}");
        }
        read
    }

    fn compiler(&self) -> &Compiler {
        self.compiler.get_or_init(|| Compiler::new((*self.model.card).clone()).unwrap())
    }

    /// Whether the grammar of `body` allows `text` as a whole answer.
    #[track_caller]
    fn allows(&self, body: &Value, text: &str) -> bool {
        let (prompt, compiler) = (self.ask(body).unwrap(), self.compiler());
        let lark = &prompt.request.grammar.as_ref().unwrap().lark;
        let mut matcher = compiler.compile(lark).unwrap_or_else(|why| panic!("{why}\n{lark}"));
        matcher.advance(&self.model.encode(text, false).unwrap()).is_ok() && allows(matcher.allowed(), EOS)
    }
}

/// `[reasoning, content, [[name, arguments], ...]]`, with arguments that are not JSON left as text.
fn parts(choice: &Choice) -> Value {
    let calls = choice.calls().iter().map(|call| {
        json!([call.name, serde_json::from_str::<Value>(&call.arguments).unwrap_or_else(|_| json!(call.arguments))])
    });
    json!([choice.reasoning(), choice.content(), calls.collect::<Value>()])
}

/// A request that offers `f`, with these parameters, and `f_all`, with none.
fn offering(parameters: Value) -> Value {
    let tools = [json!({"name": "f", "parameters": parameters}), json!({"name": "f_all"})];
    let tools = tools.map(|function| json!({"type": "function", "function": function}));
    json!({"messages": [{"role": "user", "content": "hi"}], "tools": tools})
}

fn with(body: &Value, field: &str, value: impl Into<Value>) -> Value {
    let mut body = body.clone();
    body[field] = value.into();
    body
}
