//! `baton top`, completions and help.
