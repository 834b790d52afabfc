//! The lines of a tenants file that set limits: `NAME limits SETTING=VALUE...`, where the name `*` sets the defaults.

use std::collections::{BTreeMap, HashSet};

use anyhow::{Context, bail, ensure};
use baton_server::{TenantLimits, Tenants};

const DEFAULTS: &str = "*";
const REQUESTS: &str = "requests-per-minute";
const TOKENS: &str = "tokens-per-minute";
const CACHE: &str = "cache-share";
const EXPECTED: &str = "expected requests-per-minute=N, tokens-per-minute=N or cache-share=N% after the word limits";
const MAX_PER_MINUTE: u64 = 1_000_000_000_000;

/// By tenant and setting: the line that sets it, and its value, which is `None` for no limit.
#[derive(Default)]
pub(super) struct LimitLines<'a>(BTreeMap<(&'a str, &'a str), (usize, Option<f64>)>);

impl<'a> LimitLines<'a> {
    pub fn add(&mut self, line: usize, name: &'a str, settings: &[&'a str]) -> anyhow::Result<()> {
        ensure!(!settings.is_empty(), EXPECTED);
        for word in settings {
            let (setting, text) = word.split_once('=').context(EXPECTED)?;
            if let Some((first, _)) = self.0.insert((name, setting), (line, parse(setting, text)?)) {
                bail!("that tenant's {setting} is set on line {first} too");
            }
        }
        Ok(())
    }

    pub fn apply(self, tenants: &mut Tenants) -> anyhow::Result<()> {
        let known: HashSet<&str> = tenants.limits().map(|(name, _)| &**name).chain([DEFAULTS]).collect();
        if let Some((_, (line, _))) = self.0.iter().find(|((name, _), _)| !known.contains(name)) {
            bail!("line {line}: no line gives that tenant a key; check the spelling of its name");
        }
        tenants.set_limits(|name| {
            let value = |setting| self.0.get(&(name, setting)).or_else(|| self.0.get(&(DEFAULTS, setting)))?.1;
            TenantLimits {
                requests_per_minute: value(REQUESTS).map(|count| count as u64),
                tokens_per_minute: value(TOKENS).map(|count| count as u64),
                cache_share: value(CACHE).map(|percent| (percent / 100.0) as f32),
            }
        });
        Ok(())
    }
}

/// Whether `word` has a setting's name in it, however that is spelt. As a key, anybody could guess it.
pub(super) fn is_setting(word: &str) -> bool {
    let bare = |text: &str| text.replace(['-', '_'], "").to_lowercase();
    [REQUESTS, TOKENS, CACHE].iter().any(|setting| bare(word).contains(&bare(setting)))
}

fn parse(setting: &str, text: &str) -> anyhow::Result<Option<f64>> {
    let value = match setting {
        REQUESTS | TOKENS | CACHE if text == "none" => return Ok(None),
        REQUESTS | TOKENS => {
            let count = text.parse().ok().filter(|count| (1..=MAX_PER_MINUTE).contains(count));
            count.with_context(|| format!("{setting} must be a whole number from 1 to {MAX_PER_MINUTE}, or none"))?
                as f64
        }
        CACHE => {
            let percent = text.strip_suffix('%').and_then(|number| number.parse().ok());
            let percent = percent.filter(|percent| (0.01..=100.0).contains(percent));
            percent.context("cache-share must be a percentage from 0.01% to 100%, or none")?
        }
        _ => bail!(EXPECTED),
    };
    Ok(Some(value))
}
