//! Grammars, across workers and through their deaths.
