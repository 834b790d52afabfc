//! Between text and tokens.

mod detokenizer;
mod stops;
mod template;
mod vocabulary;

pub(crate) use detokenizer::Detokenizer;
pub(crate) use stops::{StopScanner, StopString};
pub(crate) use template::ChatTemplate;
pub(crate) use vocabulary::Vocabulary;
