//! Between text and tokens.

mod calls;
mod detokenizer;
mod python;
mod reading;
mod stops;
mod template;
mod vocabulary;

pub(crate) use calls::Call;
pub(crate) use detokenizer::Detokenizer;
pub(crate) use python::spaced_json;
pub(crate) use reading::{Reading, THINK, THINK_END, Thinking};
pub(crate) use stops::{StopScanner, StopString};
pub(crate) use template::ChatTemplate;
pub(crate) use vocabulary::Vocabulary;
