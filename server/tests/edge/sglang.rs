//! What SGLang's router and tools ask of a server.
