//! Chat templates on the way in, and detokenizing, stop strings and output parsing on the way out.

mod detokenizer;
mod output_parser;
mod stops;
mod template;
mod vocabulary;

pub(crate) use detokenizer::Detokenizer;
pub(crate) use output_parser::{OutputParser, ReasoningMode, THINK, THINK_END};
pub(crate) use stops::{StopScanner, StopString};
pub(crate) use template::ChatTemplate;
pub(crate) use vocabulary::Vocabulary;
