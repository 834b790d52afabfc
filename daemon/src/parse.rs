//! Parsers for the values of flags.

use std::net::{IpAddr, ToSocketAddrs};
use std::time::Duration;

use clap::builder::RangedU64ValueParser;

/// A whole number from `least` to `most`.
pub fn count(least: u64, most: u64) -> RangedU64ValueParser<usize> {
    RangedU64ValueParser::new().range(least..=most)
}

/// An IP address, or a name that resolves to one. IPv4 is preferred.
pub fn parse_host(text: &str) -> Result<IpAddr, String> {
    let addresses = (text.trim_matches(['[', ']']), 0).to_socket_addrs().map_err(|error| error.to_string())?;
    addresses.map(|address| address.ip()).min_by_key(IpAddr::is_ipv6).ok_or_else(|| "it has no address".into())
}

/// A number of seconds, which may have a fraction.
pub fn parse_seconds(text: &str) -> Result<Duration, String> {
    let seconds = text.parse().ok().filter(|seconds| (0.001..=86400.0).contains(seconds));
    seconds
        .map(Duration::from_secs_f64)
        .ok_or_else(|| "it must be a number of seconds, with no unit, from 0.001 to 86400".into())
}
