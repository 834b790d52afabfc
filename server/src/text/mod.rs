//! Chat templates on the way in, and detokenizing, stop strings and output parsing on the way out.

mod answer;
mod byte_level;
mod detokenizer;
mod harmony;
mod history;
mod list;
mod markers;
mod output_parser;
mod parsers;
mod reasoning;
mod repairs;
mod stops;
mod template;
mod vocabulary;

pub(crate) use answer::AnswerForm;
pub(crate) use byte_level::ByteLevelEncoder;
pub(crate) use detokenizer::Detokenizer;
pub(crate) use harmony::HARMONY_RULES;
pub(crate) use output_parser::OutputParser;
pub use parsers::check_parsers;
pub(crate) use reasoning::ReasoningMode;
pub(crate) use stops::{StopScanner, StopString};
pub(crate) use template::ChatTemplate;
pub(crate) use vocabulary::Vocabulary;
