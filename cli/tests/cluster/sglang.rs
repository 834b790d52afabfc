//! SGLang's flags, routes and metrics.
