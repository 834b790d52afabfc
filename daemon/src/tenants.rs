//! The tenants file: on each line a tenant's name, and then one of its API keys or its limits.

mod limits;

use std::io::Read;
use std::path::Path;

use anyhow::{Context, bail, ensure};
use baton_server::{TenantError, Tenants};

use self::limits::LimitLines;

const MAX_BYTES: usize = 4 << 20;
/// The words that column titles and placeholders are made of.
const TITLE_WORDS: &str = "access account api auth authorization bearer change client customer display example here id key \
                           me name org organization password placeholder replace s secret string team tenant token \
                           user value x your";

pub(crate) fn load(path: &Path) -> anyhow::Result<Tenants> {
    from_file(path).with_context(|| format!("cannot use the tenants in {path:?}"))
}

fn from_file(path: &Path) -> anyhow::Result<Tenants> {
    let mut bytes = Vec::new();
    std::fs::File::open(path)?.take(MAX_BYTES as u64 + 1).read_to_end(&mut bytes)?;
    parse(&bytes)
}

/// Reads a tenants file. No error quotes it, because any word of it may be a key.
fn parse(bytes: &[u8]) -> anyhow::Result<Tenants> {
    ensure!(bytes.len() <= MAX_BYTES, "it is larger than {} MiB", MAX_BYTES >> 20);
    // Names and keys are ASCII, so a comment may be in any encoding.
    let text = baton_text::decode_lossy(bytes).replace("\r\n", "\n").replace('\r', "\n");
    let (mut tenants, mut keys, mut limits) = (Tenants::default(), Vec::new(), LimitLines::default());
    for (number, line) in (1..).zip(baton_text::lines(&text)) {
        let words = line.split_whitespace().take_while(|word| !word.starts_with('#'));
        let (name, key) = match words.collect::<Vec<_>>()[..] {
            [] => continue,
            [name, "limits", ref settings @ ..] => {
                limits.add(number, name, settings).with_context(|| format!("line {number}"))?;
                continue;
            }
            [name, key] => (name, key),
            _ => bail!("line {number}: expected a tenant's name, a space, and one API key or the word limits"),
        };
        ensure!(
            !is_heading(name, key),
            "line {number}: it reads as a heading or a placeholder, and anybody could guess such a key; start the line \
             with #, or write a real key"
        );
        ensure!(
            !limits::is_setting(key),
            "line {number}: that is a limit and not a key; write the word limits before it"
        );
        if let Err(error) = tenants.add(name, key) {
            match keys.iter().find(|&&(_, other)| error == TenantError::Duplicate && other == key) {
                Some((first, _)) => bail!("line {number}: {error}; it is on line {first} too"),
                None => bail!("line {number}: {error}"),
            }
        }
        keys.push((number, key));
    }
    ensure!(!keys.is_empty(), "it has no keys; write a tenant's name, a space and an API key on each line");
    limits.apply(&mut tenants)?;
    Ok(tenants)
}

/// Whether a line has the titles of the columns, the rule under them, or a placeholder for a key.
fn is_heading(name: &str, key: &str) -> bool {
    let bare = |text: &str| text.replace(|c: char| !c.is_alphanumeric(), "").to_lowercase();
    let (name, key) = (bare(name), bare(key));
    let speaks_of_keys =
        !key.contains(char::is_numeric) && ["key", "token", "secret"].iter().any(|it| key.contains(it));
    is_title(&key) || (speaks_of_keys && is_title(&name))
}

/// Whether `text` is nothing but [`TITLE_WORDS`].
fn is_title(mut text: &str) -> bool {
    while let Some(rest) = TITLE_WORDS.split(' ').filter_map(|word| text.strip_prefix(word)).min_by_key(|it| it.len()) {
        text = rest;
    }
    text.is_empty()
}

#[cfg(test)]
mod tests {
    use super::*;

    const FIXTURE: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../fixtures/tenants-v1.txt");
    const KEY: &str = "0123456789abcdef";

    #[test]
    fn a_limit_without_its_word_is_not_taken_for_a_key() {
        for setting in ["requests-per-minute=600", "Tokens_Per_Minute:100000", "limits=tokens-per-minute=5"] {
            let error = parse(format!("acme {KEY}\nacme {setting}").as_bytes()).err().unwrap().to_string();
            assert!(error.starts_with("line 2: that is a limit"), "{error}");
        }
    }

    fn assert_is_fixture(tenants: &Tenants) {
        for (key, name) in [
            ("sk-test-acme-0000000001", Some("acme")),
            ("sk-test-acme-0000000002", Some("acme")),
            ("sk-test-globex-00000001", Some("globex")),
            ("dGVzdCBrZXk+Pz8/~_.-==", Some("ops@initech.test")),
            ("sk-test-acme-0000000000", None),
            ("sk-test-acme-000000000", None),
            ("acme", None),
        ] {
            assert_eq!(tenants.owner(key.as_bytes()).map(|name| &**name), name, "{key}");
        }
    }

    #[test]
    fn the_first_format_still_opens() {
        assert_is_fixture(&from_file(Path::new(FIXTURE)).unwrap());
    }

    #[test]
    fn a_tenant_has_its_own_limits_over_the_defaults() {
        let tenants = from_file(Path::new(&FIXTURE.replace("v1", "v2"))).unwrap();
        assert_is_fixture(&tenants);
        let mut all = Vec::from_iter(
            tenants.limits().map(|(name, it)| (&**name, it.requests_per_minute, it.tokens_per_minute, it.cache_share)),
        );
        all.sort_by_key(|limits| limits.0);
        let (acme, globex) = (("acme", Some(600), Some(2_000_000), Some(0.5)), ("globex", None, None, Some(0.125)));
        assert_eq!(all, [acme, globex, ("ops@initech.test", Some(60), None, Some(0.125))]);
    }

    #[test]
    fn a_file_reads_the_same_however_it_was_saved() {
        let clean = std::fs::read_to_string(FIXTURE).unwrap();
        let windows = format!("\u{feff}{}", clean.replace('\n', " \r\n\r\n"));
        let utf16 = |bytes: fn(u16) -> [u8; 2]| windows.encode_utf16().flat_map(bytes).collect();
        let latin1 = [b"# caf\xe9\n", clean.trim_end().as_bytes()].concat();
        let old_mac = clean.replace('\n', "\r").into();
        for bytes in [windows.clone().into(), utf16(u16::to_le_bytes), utf16(u16::to_be_bytes), latin1, old_mac] {
            assert_is_fixture(&parse(&bytes).unwrap());
        }
    }

    #[test]
    fn a_bad_line_is_named_and_never_quoted() {
        for (line, expected) in [
            ("KEY", "expected a tenant's name"),
            ("acme = KEY", "expected a tenant's name"),
            ("acme: KEY", "a tenant's name has"),
            ("ac\u{1f}me KEY", "a tenant's name has"),
            ("KEYKEYKEYKEYx KEY", "a tenant's name has"),
            ("KEY acme", "follows the tenant's name"),
            ("acme \"KEY\"", "a key has only"),
            ("acme KEY#old", "a key has only"),
            ("first KEY0", "on line 2 too"),
            ("second KEY0", "on line 2 too"),
            ("first limits", "expected requests-per-minute=N"),
            ("first limits KEY", "expected requests-per-minute=N"),
            ("first limits tokens-per-minute=KEY", "tokens-per-minute must be a whole number"),
            ("first limits requests-per-minute=0", "requests-per-minute must be a whole number"),
            ("first limits cache-share=0.5", "cache-share must be a percentage"),
            ("first limits cache-share=101%", "cache-share must be a percentage"),
            ("first limits cache-share=1% cache-share=2%", "is set on line 4 too"),
            ("KEY limits cache-share=1%", "no line gives that tenant a key"),
        ] {
            let text = format!("# Keys\r\nfirst KEY0\r\n\r\n{line}\r\n").replace("KEY", KEY);
            let error = format!("{:#}", parse(text.as_bytes()).err().expect(line));
            assert!(error.starts_with("line 4: ") && error.contains(expected) && !error.contains(KEY), "{error}");
        }
    }

    #[test]
    fn a_heading_or_a_placeholder_is_never_taken_for_a_key() {
        let with = |line: &str| parse(format!("{line}\nacme {KEY}\n").as_bytes());
        for line in [
            "tenant_name tenant_api_key_value",
            "TenantName\tAuthorizationToken",
            "customers key-issued-by-the-portal",
            "tenant key",
            "------ --------------------",
            "acme YOUR_API_KEY_HERE",
            "acme changeme-changeme",
            "acme xxxxxxxxxxxxxxxxxxxx",
        ] {
            let error = with(line).err().expect(line).to_string();
            assert!(error.starts_with("line 1: it reads as a heading"), "{error}");
        }
        assert!(
            ["tenant sk-key-5d18a7c3e94b60f2", "globex the-key-of-tenant-globex"].iter().all(|it| with(it).is_ok())
        );
    }

    #[test]
    fn a_file_with_no_keys_or_past_the_limit_is_refused() {
        let refusal = |bytes: &[u8]| parse(bytes).err().unwrap().to_string();
        assert!(refusal(b"").contains("no keys"));
        assert!(refusal(format!("\u{feff}\n# acme {KEY}\n").as_bytes()).contains("no keys"));
        assert!(refusal(&vec![b'\n'; MAX_BYTES + 1]).contains("4 MiB"));
    }
}
