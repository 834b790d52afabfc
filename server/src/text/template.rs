//! Chat templates, set up as transformers sets up Jinja.

use std::collections::BTreeMap;
use std::fmt::Write;
use std::io;

use baton_budget::job::{self, Work};
use minijinja::syntax::SyntaxConfig;
use minijinja::value::Serde;
use minijinja::{Environment, Error, ErrorKind};
use serde_json::{Map, Value};

use super::{ReasoningMode, THINK, THINK_END};
use crate::python;
use crate::tools::ToolFormat;

const NAME: &str = "chat template";
/// The limit on a template's steps. Some templates loop over all the messages, or all the tools, for each message.
const MAX_STEPS: u64 = 20_000_000;
const MAX_PROMPT_BYTES: usize = 32 << 20;
/// Rendering a message takes about as long as tokenizing this much.
const TEXT_BYTES_PER_MESSAGE: usize = 32;

pub(crate) struct ChatTemplate {
    environment: Environment<'static>,
    /// The format of its model's tool calls.
    pub tool_format: ToolFormat,
    /// Whether the template renders `tools` itself.
    pub supports_tools: bool,
    has_reasoning: bool,
}

impl ChatTemplate {
    pub fn new(source: &str, special_tokens: &BTreeMap<String, String>) -> Result<Self, Error> {
        let mut environment = Environment::new();
        environment.set_syntax(SyntaxConfig::builder().trim_blocks(true).lstrip_blocks(true).build()?);
        environment.set_fuel(Some(MAX_STEPS));
        environment.set_unknown_method_callback(minijinja_contrib::pycompat::unknown_method_callback);
        environment.set_formatter(|out, _, value| Ok(out.write_str(&python::string(value))?));
        environment.add_filter("string", python::string);
        environment.add_filter("tojson", python::tojson);
        environment.add_test("iterable", python::is_iterable);
        environment.add_test("sequence", python::is_iterable);
        environment.add_function("raise_exception", raise_exception);
        environment.add_function("strftime_now", strftime_now);
        for (name, token) in special_tokens {
            environment.add_global(name.clone(), token.clone());
        }
        // A template that was pasted into a JSON file can still have its byte order mark and its Windows line ends.
        let source = baton_text::decode_lossy(source.as_bytes()).replace("\r\n", "\n");
        environment.add_template_owned(NAME, without_generation_tags(&source))?;
        let supports_tools = environment.get_template(NAME)?.undeclared_variables(false).contains("tools");
        let tool_format = if supports_tools { ToolFormat::of(&source) } else { ToolFormat::JsonLines };
        Ok(Self {
            environment,
            tool_format,
            supports_tools,
            has_reasoning: source.contains(THINK) || source.contains(THINK_END),
        })
    }

    /// Whether the answer to `prompt`, which this template rendered, begins with reasoning.
    pub fn reasoning_after(&self, prompt: &str) -> ReasoningMode {
        match prompt.trim_end() {
            end if !self.has_reasoning || end.ends_with(THINK_END) => ReasoningMode::Never,
            end if end.ends_with(THINK) => ReasoningMode::Open,
            _ => ReasoningMode::Optional,
        }
    }

    pub fn render(&self, variables: &Map<String, Value>) -> Result<String, String> {
        let messages = variables.get("messages").and_then(Value::as_array).map_or(0, Vec::len);
        job::checkpoint(Work::text(messages * TEXT_BYTES_PER_MESSAGE)).map_err(|failure| failure.to_string())?;
        let (template, mut prompt) =
            (self.environment.get_template(NAME).expect("it was added"), PromptWriter(Vec::new()));
        match template.render_captured_to(Serde(variables), &mut prompt) {
            Ok(_) => Ok(String::from_utf8(prompt.0).expect("a template writes text")),
            Err(error) => Err(match error.kind() {
                ErrorKind::OutOfFuel => format!("the limit is {MAX_STEPS} steps of the template; send fewer messages"),
                ErrorKind::WriteFailure => format!("the limit is {} MiB of text", MAX_PROMPT_BYTES >> 20),
                _ => error.to_string(),
            }),
        }
    }
}

/// A template's output, which counts against its job.
struct PromptWriter(Vec<u8>);

impl io::Write for PromptWriter {
    fn write(&mut self, text: &[u8]) -> io::Result<usize> {
        if self.0.len() + text.len() > MAX_PROMPT_BYTES {
            return Err(io::ErrorKind::FileTooLarge.into());
        }
        job::reserve(text.len()).and_then(|()| job::checkpoint(Work::json(text.len()))).map_err(io::Error::other)?;
        self.0.write(text)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

fn raise_exception(message: String) -> Result<String, Error> {
    Err(Error::new(ErrorKind::InvalidOperation, message))
}

/// In UTC, so that every router and worker renders the same prompt.
fn strftime_now(format: &str) -> Result<String, Error> {
    let mut text = String::new();
    match write!(text, "{}", chrono::Utc::now().format(format)) {
        Ok(()) => Ok(text),
        Err(_) => raise_exception(format!("strftime_now cannot use the format {format:?}")),
    }
}

/// `{% generation %}` marks the assistant's text for training. `with` also renders its body, and trims the same space.
fn without_generation_tags(source: &str) -> String {
    let rewrite = |piece: &str| {
        let tag = piece.split_once("%}").map_or("", |(tag, _)| tag);
        match tag.trim_matches(|c: char| c.is_whitespace() || c == '-' || c == '+') {
            "generation" | "endgeneration" => piece.replacen("generation", "with", 1),
            _ => piece.to_owned(),
        }
    };
    source.split("{%").map(rewrite).collect::<Vec<_>>().join("{%")
}
