//! Chat templates, set up as transformers sets up Jinja.

use std::fmt::Write;
use std::io;

use baton_budget::job::{self, Work};
use baton_request::ModelCard;
use minijinja::syntax::SyntaxConfig;
use minijinja::value::Serde;
use minijinja::{Environment, Error, ErrorKind};
use serde_json::{Map, Value, json};

use super::history::HistoryForm;
use super::parsers::Parsers;
use super::repairs::Repairs;
use super::{ReasoningMode, harmony, list};
use crate::python;
use crate::tools::{Arguments, Call, JSON_LINES, ToolFormat};

const NAME: &str = "chat template";
/// The limit on a template's steps. Some templates loop over all the messages, or all the tools, for each message.
const MAX_STEPS: u64 = 20_000_000;
const MAX_PROMPT_BYTES: usize = 32 << 20;
/// Rendering a message takes about as long as tokenizing this much.
const TEXT_BYTES_PER_MESSAGE: usize = 32;

pub(crate) struct ChatTemplate {
    environment: Environment<'static>,
    /// The format of its model's tool calls.
    pub tool_format: &'static ToolFormat,
    /// Whether the template renders `tools` itself.
    pub supports_tools: bool,
    /// Whether it renders earlier calls and their results, though it does not render `tools`.
    pub writes_only_calls: bool,
    pub reasoning: ReasoningMode,
    history: HistoryForm,
    repairs: Repairs,
    /// The model's other template, for chats that offer tools.
    tool_use: Option<Box<Self>>,
}

impl ChatTemplate {
    /// The templates of `card`, whose default one is `source`. `is_token` says whether a text is one token of the model.
    pub fn new(source: &str, card: &ModelCard, is_token: &dyn Fn(&str) -> bool) -> Result<Self, String> {
        let parsers = Parsers::of(card)?;
        let load = |source| Self::load(source, card, &parsers, is_token).map_err(|error| error.to_string());
        let tool_use = card.tool_use_template.as_deref().map(load).transpose()?;
        Ok(Self { tool_use: tool_use.map(Box::new), ..load(source)? })
    }

    fn load(source: &str, card: &ModelCard, parsers: &Parsers, is_token: &dyn Fn(&str) -> bool) -> Result<Self, Error> {
        let mut environment = Environment::new();
        environment.set_syntax(SyntaxConfig::builder().trim_blocks(true).lstrip_blocks(true).build()?);
        environment.set_fuel(Some(MAX_STEPS));
        environment.set_unknown_method_callback(minijinja_contrib::pycompat::unknown_method_callback);
        environment.set_formatter(|out, _, value| Ok(out.write_str(&python::string(value))?));
        environment.add_filter("string", python::string);
        environment.add_filter("indent", python::indent);
        environment.add_filter("tojson", python::tojson);
        environment.add_test("iterable", python::is_iterable);
        environment.add_test("sequence", python::is_iterable);
        environment.add_function("raise_exception", raise_exception);
        environment.add_function("strftime_now", strftime_now);
        if source.contains(".append(") {
            environment.add_function("namespace", list::namespace);
        }
        for (name, token) in &card.special_tokens {
            environment.add_global(name.clone(), token.clone());
        }
        // A template that was pasted into a JSON file can still have its byte order mark and its Windows line ends.
        let source = baton_text::decode_lossy(source.as_bytes()).replace("\r\n", "\n");
        environment.add_template_owned(NAME, without_generation_tags(&source))?;
        let supports_tools = environment.get_template(NAME)?.undeclared_variables(false).contains("tools");
        let own = ToolFormat::of(&source);
        let can_be_taught =
            matches!(own.call, Call::Headed(_, Arguments::Json)) && (!own.is_inherited || is_token(own.markers[0]));
        let own = if supports_tools || can_be_taught { own } else { &JSON_LINES };
        let (tool_format, reasoning) = parsers.choose(&source, own);
        let writes_only_calls = !supports_tools && can_be_taught && tool_format.name == own.name;
        let (history, repairs, tool_use) = Default::default();
        let mut template =
            Self { environment, tool_format, supports_tools, writes_only_calls, reasoning, history, repairs, tool_use };
        template.history = HistoryForm::of(|messages| template.render_sample(messages));
        template.repairs = Repairs::of(|mut messages| {
            template.history.apply(&mut messages);
            template.render_sample(messages)
        });
        Ok(template)
    }

    /// Renders a made-up chat, which shows what the template takes.
    fn render_sample(&self, messages: Vec<Value>) -> Option<String> {
        let parameters = json!({"type": "object", "properties": {"a": {"type": "string", "description": "A"}}});
        let tool = json!({"type": "function", "function": {"name": "f", "description": "F", "parameters": parameters}});
        self.render(json!({"messages": messages, "tools": [tool], "add_generation_prompt": true}).as_object()?).ok()
    }

    /// The template for a chat that offers tools.
    pub fn for_tools(&self) -> &Self {
        self.tool_use.as_deref().unwrap_or(self)
    }

    /// The texts that frame its model's reasoning and calls.
    pub fn framing_texts(&self) -> Vec<&'static str> {
        [self.reasoning.texts(), self.for_tools().reasoning.texts(), self.for_tools().tool_format.texts()].concat()
    }

    /// Gives a chat's messages and tools the form that this template wants.
    pub fn adapt(&self, messages: &mut Vec<Value>, tools: &mut [Value]) {
        self.repair(messages);
        if self.reasoning == ReasoningMode::Channels {
            harmony::adapt(messages, tools);
        }
        self.history.apply(messages);
    }

    /// Rewrites what this template would refuse or leave out.
    pub fn repair(&self, messages: &mut Vec<Value>) {
        self.repairs.apply(messages);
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
