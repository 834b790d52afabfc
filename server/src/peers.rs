//! Which hosts a public request may make a worker dial.

use std::collections::HashSet;
use std::net::{IpAddr, Ipv4Addr};
use std::str::FromStr;
use std::sync::Mutex;

use baton_request::Failure;
use ipnet::IpNet;

use crate::fields::shorten;

const FIELD: &str = "bootstrap_host";
/// Past this many, members are forgotten, and learned again as routers name them.
const MAX_MEMBERS: usize = 4096;
pub(crate) const MAX_NAME_BYTES: usize = 253;

/// One `--allow-peer`: a host name, an address, or a network in CIDR form.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct PeerRule(Rule);

#[derive(Clone, Debug, PartialEq, Eq)]
enum Rule {
    Name(String),
    Network(IpNet),
}

impl FromStr for PeerRule {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let (host, prefix) = text.split_once('/').map_or((text, None), |(host, prefix)| (host, Some(prefix)));
        match (address(host), prefix) {
            (Some(base), _) => {
                let width = if base.is_ipv4() { 32 } else { 128 };
                let bits = prefix.map_or(Some(width), |prefix| prefix.parse().ok());
                let network = bits.and_then(|bits| IpNet::new(base, bits).ok());
                Ok(Self(Rule::Network(network.ok_or_else(|| format!("the prefix length must be from 0 to {width}"))?)))
            }
            (None, None) if is_name(host) => Ok(Self(Rule::Name(host.to_owned()))),
            _ => Err("it must be a host name, an IP address, or a network such as 10.0.0.0/8".into()),
        }
    }
}

impl PeerRule {
    fn contains(&self, ip: IpAddr) -> bool {
        matches!(self.0, Rule::Network(network) if network.contains(&ip))
    }

    fn names(&self, host: &str) -> bool {
        matches!(&self.0, Rule::Name(name) if name.eq_ignore_ascii_case(host))
    }
}

/// Loopback, the prefill workers that routers with the cluster secret have named, and what the operator has listed.
#[derive(Debug, Default)]
pub struct AllowedPeers {
    rules: Vec<PeerRule>,
    members: Mutex<HashSet<IpAddr>>,
}

#[derive(Debug, PartialEq)]
enum DialDecision {
    Dial(IpAddr),
    LookUp,
    Refuse,
}

impl AllowedPeers {
    /// A list with these rules and no members yet.
    pub fn new(rules: Vec<PeerRule>) -> Self {
        Self { rules, members: Mutex::default() }
    }

    pub(crate) fn add_member(&self, ip: IpAddr) {
        let mut members = self.members.lock().unwrap();
        if members.len() == MAX_MEMBERS {
            members.clear();
        }
        members.insert(ip.to_canonical());
    }

    /// The address of `host`, if it is allowed. A name that is not allowed is not looked up either.
    pub(crate) async fn resolve(&self, host: &str) -> Result<IpAddr, Failure> {
        let refusal = |why: &str| Failure::invalid(FIELD, format!("{FIELD} {:?} {why}", shorten(host)));
        match self.decide(host) {
            DialDecision::Dial(ip) => Ok(ip),
            DialDecision::LookUp => {
                let found = tokio::net::lookup_host((host, 0)).await.into_iter().flatten();
                found.map(|address| address.ip()).min_by_key(IpAddr::is_ipv6).ok_or_else(|| refusal("has no address"))
            }
            DialDecision::Refuse => {
                Err(refusal("is not loopback, a member of the cluster, or listed with --allow-peer"))
            }
        }
    }

    fn decide(&self, host: &str) -> DialDecision {
        let allowed = |ip: IpAddr| {
            ip.is_loopback()
                || self.rules.iter().any(|rule| rule.contains(ip))
                || self.members.lock().unwrap().contains(&ip)
        };
        match literal(host) {
            Some(ip) if allowed(ip) => DialDecision::Dial(ip),
            None if self.rules.iter().any(|rule| rule.names(host)) => DialDecision::LookUp,
            _ => DialDecision::Refuse,
        }
    }
}

/// The address of a host that needs no look-up.
pub(crate) fn literal(host: &str) -> Option<IpAddr> {
    address(host).or_else(|| host.eq_ignore_ascii_case("localhost").then_some(Ipv4Addr::LOCALHOST.into()))
}

/// An IPv6 address may have the brackets that it has in a URL.
fn address(host: &str) -> Option<IpAddr> {
    let bare = host.strip_prefix('[').and_then(|host| host.strip_suffix(']')).unwrap_or(host);
    bare.parse().ok().map(|ip: IpAddr| ip.to_canonical())
}

/// Whether `host` is a DNS name. Digits and dots alone are a mistyped address, not a name.
pub(crate) fn is_name(host: &str) -> bool {
    host.len() <= MAX_NAME_BYTES
        && host.bytes().any(|byte| byte.is_ascii_alphabetic())
        && host.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-._".contains(&byte))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn peers(rules: &[&str]) -> AllowedPeers {
        AllowedPeers::new(rules.iter().map(|rule| rule.parse().unwrap()).collect())
    }

    fn dial(ip: &str) -> DialDecision {
        DialDecision::Dial(ip.parse().unwrap())
    }

    #[test]
    fn without_rules_only_loopback_and_members_are_dialled() {
        let peers = peers(&[]);
        assert_eq!(peers.decide("127.0.0.2"), dial("127.0.0.2"));
        assert_eq!(peers.decide("[::1]"), dial("::1"));
        assert_eq!(peers.decide("LocalHost"), dial("127.0.0.1"));
        let strangers = ["192.0.2.7", "::ffff:192.0.2.7", "0.0.0.0", "::", "", "2130706433", "127.1", "localhost.test"];
        for host in strangers {
            assert_eq!(peers.decide(host), DialDecision::Refuse, "{host}");
        }
        peers.add_member("192.0.2.7".parse().unwrap());
        assert_eq!(peers.decide("::ffff:192.0.2.7"), dial("192.0.2.7"));
        assert_eq!(peers.decide("192.0.2.8"), DialDecision::Refuse);
    }

    #[test]
    fn a_rule_allows_its_own_network_or_name_and_nothing_beside_it() {
        let peers = peers(&["192.0.2.128/25", "198.51.100.4", "2001:db8:1::/48", "prefill.test"]);
        for host in ["192.0.2.128", "192.0.2.255", "198.51.100.4", "2001:db8:1:ffff::1"] {
            assert_eq!(peers.decide(host), dial(host));
        }
        assert_eq!(peers.decide("Prefill.TEST"), DialDecision::LookUp);
        for host in ["192.0.2.127", "198.51.100.5", "2001:db8:2::1", "a.prefill.test", "prefill.test.other.test"] {
            assert_eq!(peers.decide(host), DialDecision::Refuse, "{host}");
        }
    }

    #[test]
    fn a_mistyped_rule_is_refused() {
        for text in ["", "10.0.0.0/33", "::/129", "10.0.0/8", "10.0.0.256", "host/8", "host:80", "*.test", "10.0.0.0/"]
        {
            assert!(text.parse::<PeerRule>().is_err(), "{text}");
        }
    }
}
