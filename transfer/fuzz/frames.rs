//! Any bytes, as each kind of frame that a peer can send.

#![no_main]

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    baton_transfer::parse_frames(bytes);
    // Chance seldom writes a header that fits its body.
    baton_transfer::parse_frames(&[&(bytes.len() as u32).to_le_bytes(), bytes].concat());
});
