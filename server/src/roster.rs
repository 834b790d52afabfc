//! The roster: the workers that operators have added and removed through `/workers`.
//!
//! Every router and every worker keeps a copy. Merging two copies keeps the later listing of each URL, so copies agree
//! once they have met, in whatever order that happens.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use crate::Role;

/// Past this many URLs, the oldest removals are forgotten.
const MAX_LISTINGS: usize = 2 * Roster::MAX_WORKERS;

/// What was last said of each worker's URL.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Roster(BTreeMap<String, Listing>);

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
struct Listing {
    /// The listing with the higher version is the later one. Signatures break a tie.
    version: u64,
    /// A router's proof that it made this listing. A worker with no secret takes a roster from any local program, which
    /// must not be a way around the router's admin key.
    signature: String,
    /// The role that the worker was added in, or none if it was removed.
    role: Option<Role>,
}

fn sign(token: &str, url: &str, version: u64, role: Option<Role>) -> blake3::Hash {
    let key = blake3::derive_key("baton roster listing", token.as_bytes());
    blake3::keyed_hash(&key, format!("{version} {} {url}", role.map_or(String::new(), |it| it.to_string())).as_bytes())
}

impl Roster {
    /// The most workers that can be added.
    pub const MAX_WORKERS: usize = 1024;

    /// Each URL, with the role that it was added in, or none if it was removed.
    pub fn listings(&self) -> impl Iterator<Item = (&str, Option<Role>)> {
        self.0.iter().map(|(url, listing)| (url.as_str(), listing.role))
    }

    /// Lists a worker as added in `role`, or as removed. `token` is the router's link token. `now_millis` is the time of
    /// day, which orders only those changes that were made before either router had heard of the other's.
    pub fn set(&mut self, url: &str, role: Option<Role>, token: &str, now_millis: u64) {
        let version = self.0.get(url).map_or(now_millis, |old| now_millis.max(old.version + 1));
        let listing = Listing { version, signature: sign(token, url, version, role).to_string(), role };
        self.merge(Self([(url.to_owned(), listing)].into()));
    }

    /// The listings that a router with this link token made.
    pub fn signed_with(mut self, token: &str) -> Self {
        self.0.retain(|url, Listing { version, signature, role }| {
            blake3::Hash::from_hex(signature).is_ok_and(|given| given == sign(token, url, *version, *role))
        });
        self
    }

    /// Takes the listings of `other` that are later than its own.
    pub fn merge(&mut self, other: Self) {
        for (url, listing) in other.0 {
            if self.0.get(&url).is_none_or(|own| (own.version, &own.signature) < (listing.version, &listing.signature))
            {
                self.0.insert(url, listing);
            }
        }
        if self.0.len() > MAX_LISTINGS {
            let mut listings = Vec::from_iter(std::mem::take(&mut self.0));
            listings.sort_by_key(|(_, listing)| std::cmp::Reverse((listing.role.is_some(), listing.version)));
            self.0.extend(listings.into_iter().take(MAX_LISTINGS));
        }
    }

    /// Equal for equal rosters, and 0 for an empty one.
    pub fn digest(&self) -> u64 {
        let word = |listing: &Listing| {
            u64::from_le_bytes(blake3::hash(listing.signature.as_bytes()).as_bytes().as_chunks().0[0])
        };
        self.0.values().map(word).fold(0, u64::wrapping_add)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn merged(mut roster: Roster, other: &Roster) -> Roster {
        roster.merge(other.clone());
        roster
    }

    #[test]
    fn copies_agree_in_either_order_and_a_slow_clock_does_not_undo_a_removal() {
        let mut first = Roster::default();
        first.set("a", Some(Role::Decode), "token", 900);
        let mut second = first.clone();
        second.set("a", None, "token", 100);
        first.set("b", Some(Role::Prefill), "token", 901);
        assert_ne!(first.digest(), second.digest());
        let both = merged(first.clone(), &second);
        assert_eq!(Vec::from_iter(both.listings()), [("a", None), ("b", Some(Role::Prefill))]);
        assert_eq!(both.digest(), merged(second, &first).digest());
    }

    #[test]
    fn a_listing_counts_only_as_a_router_with_the_same_token_signed_it() {
        let mut roster = Roster::default();
        roster.set("a", None, "token", 1);
        assert_eq!(roster.clone().signed_with("token"), roster);
        assert_eq!(roster.clone().signed_with("other"), Roster::default());
        roster.0.get_mut("a").unwrap().role = Some(Role::Decode);
        assert_eq!(roster.signed_with("token"), Roster::default());
    }

    #[test]
    fn a_full_roster_forgets_its_oldest_removals_and_no_worker() {
        let mut roster = Roster::default();
        roster.set("kept", Some(Role::Decode), "token", 0);
        (1..=MAX_LISTINGS as u64).for_each(|at| roster.set(&at.to_string(), None, "token", at));
        assert_eq!(roster.0.len(), MAX_LISTINGS);
        assert_eq!(["kept", "1", "2"].map(|url| roster.0.contains_key(url)), [true, false, true]);
    }
}
