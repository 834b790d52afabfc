//! Grammars are compiled and followed in child processes.
//!
//! llguidance counts most of its work, but one step that it does not count can take minutes and gigabytes, and nothing
//! can interrupt it. A process can be paused, measured and ended. There are three generations, each forked from the last:
//!
//! | Process | Is sent | Holds |
//! |---|---|---|
//! | The root, which is this program run again | The model's card | The vocabulary |
//! | One for each grammar | Its text | The compiled grammar and its first mask |
//! | One for each running answer | Tokens | The answer's place in the grammar. Once that ends, it may serve another |
//!
//! Each has its own socket to the worker, and ends when that closes. While it works, it stops after every slice of
//! processor time, says what it has used, and waits to be told to go on.

mod child;
mod heap;
mod meter;
mod parent;
mod socket;
mod step;
mod wire;

pub use self::child::serve_grammars_if_asked;
pub(super) use self::parent::GrammarProcess;
pub(super) use self::step::{Masks, Step};
pub(super) use self::wire::to_words;

/// Says that standard input is the socket of a root.
const VARIABLE: &str = "BATON_GRAMMAR_PROCESS";
