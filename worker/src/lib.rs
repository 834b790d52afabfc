//! Joins an engine to the HTTP edge: the flags and wiring that both roles share.
