//! API keys and secrets, on every listener.
