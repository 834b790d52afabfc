//! Parses and displays the address of a store.

use std::collections::BTreeMap;
use std::fmt;
use std::path::PathBuf;
use std::str::FromStr;

use redis::IntoConnectionInfo;
use url::Url;

use crate::StorageError;

const REDIS_SCHEMES: [&str; 4] = ["redis", "rediss", "valkey", "valkeys"];
/// It follows any of those.
const CLUSTER: &str = "+cluster";

/// A folder's path, `redis://[[USER]:PASSWORD@]HOST[:PORT][/DB]`, `redis+cluster://` with a list of such hosts, or
/// `s3://BUCKET[/PREFIX]`. It never shows a password.
#[derive(Clone)]
pub struct Location(pub(crate) StoreAddress);

#[derive(Clone)]
pub(crate) enum StoreAddress {
    Folder(PathBuf),
    Redis(Url),
    RedisCluster(Vec<Url>),
    S3 { bucket: String, prefix: object_store::path::Path, variables: Variables },
}

/// The environment's `AWS_*` variables, by name.
pub(crate) type Variables = BTreeMap<String, String>;

impl FromStr for Location {
    type Err = StorageError;

    fn from_str(text: &str) -> Result<Self, StorageError> {
        let variables = std::env::vars_os();
        Self::new(text, variables.filter_map(|(name, value)| name.into_string().ok().zip(value.into_string().ok())))
    }
}

impl Location {
    /// Parses `text`. A bucket's endpoint and keys come from `environment`; `FromStr` passes the process's own.
    ///
    /// No error quotes `text`: in a malformed address, any part may be the password.
    pub fn new(text: &str, environment: impl IntoIterator<Item = (String, String)>) -> Result<Self, StorageError> {
        let (scheme, rest) = text.split_once(':').unwrap_or_default();
        let scheme = scheme.trim().to_ascii_lowercase();
        let place = if REDIS_SCHEMES.contains(&scheme.as_str()) {
            redis(text).map(StoreAddress::Redis)
        } else if let Some(scheme) = scheme.strip_suffix(CLUSTER).filter(|scheme| REDIS_SCHEMES.contains(scheme)) {
            redis_cluster(scheme, rest)
        } else if scheme == "s3" {
            let is_set = |(name, value): &(String, String)| name.starts_with("AWS_") && !value.is_empty();
            s3(rest, environment.into_iter().filter(is_set).collect())
        } else if text.contains("://") {
            Err("its scheme is unknown; give a folder's path, redis://HOST:PORT or s3://BUCKET/PREFIX")
        } else if text.trim().is_empty() {
            Err("it is empty")
        } else {
            Ok(StoreAddress::Folder(text.into()))
        };
        place.map(Self).map_err(StorageError::Location)
    }

    /// Whether it is a folder, and not a server.
    pub fn is_folder(&self) -> bool {
        matches!(self.0, StoreAddress::Folder(_))
    }
}

fn redis(text: &str) -> Result<Url, &'static str> {
    // A password with a bare `?` or `#` parses as a query or a fragment, so both are refused.
    let usable =
        |url: &Url| url.query().is_none() && url.fragment().is_none() && url.as_str().into_connection_info().is_ok();
    (Url::parse(text).ok().filter(usable))
        .ok_or("write redis://[[USER]:PASSWORD@]HOST[:PORT][/DB], with the password percent-encoded")
}

fn redis_cluster(scheme: &str, rest: &str) -> Result<StoreAddress, &'static str> {
    const FORM: &str =
        "write redis+cluster://[[USER]:PASSWORD@]HOST:PORT[,HOST:PORT...], with the password percent-encoded";
    let rest = rest.strip_prefix("//").ok_or(FORM)?;
    let (user, hosts) = rest.split_at(rest.rfind('@').map_or(0, |at| at + 1));
    let node = |host| redis(&format!("{scheme}://{user}{host}")).ok().filter(|url| matches!(url.path(), "" | "/"));
    hosts.split(',').map(str::trim).map(node).collect::<Option<_>>().map(StoreAddress::RedisCluster).ok_or(FORM)
}

fn s3(rest: &str, variables: Variables) -> Result<StoreAddress, &'static str> {
    const FORM: &str = "write s3://BUCKET[/PREFIX], and give the endpoint and the keys in AWS_* variables";
    let rest = rest.strip_prefix("//").ok_or(FORM)?;
    let (bucket, prefix) = rest.split_once('/').unwrap_or((rest, ""));
    let is_name = |c: char| c.is_ascii_alphanumeric() || ".-_".contains(c);
    if !bucket.starts_with(|c: char| c.is_ascii_alphanumeric()) || !bucket.chars().all(is_name) {
        return Err(FORM);
    }
    let prefix = object_store::path::Path::parse(prefix)
        .map_err(|_| "the prefix has a control character, or a segment that is empty, `.` or `..`")?;
    Ok(StoreAddress::S3 { bucket: bucket.into(), prefix, variables })
}

impl fmt::Display for Location {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.0 {
            StoreAddress::Folder(path) => path.display().fmt(f),
            // The user name is hidden too, since a password is often written in its place.
            StoreAddress::Redis(url) => write!(f, "{}://{}", url.scheme(), &url[url::Position::BeforeHost..]),
            StoreAddress::RedisCluster(nodes) => {
                let hosts =
                    Vec::from_iter(nodes.iter().map(|url| &url[url::Position::BeforeHost..url::Position::AfterPort]));
                write!(f, "{}{CLUSTER}://{}", nodes[0].scheme(), hosts.join(","))
            }
            StoreAddress::S3 { bucket, prefix, .. } => write!(f, "s3://{bucket}/{prefix}"),
        }
    }
}

impl fmt::Debug for Location {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.to_string().fmt(f)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_location_is_shown_without_its_password() {
        for (text, shown) in [
            ("cache/kv: old", "cache/kv: old"),
            ("redis://me:hunter2@db:6380/3", "redis://db:6380/3"),
            ("REDISS://:hunter2@[::1]", "rediss://[::1]"),
            ("valkey://hunter2@db", "valkey://db"),
            ("rediss+cluster://me:hun,ter2@a:1, [::1]:2/", "rediss+cluster://a:1,[::1]:2"),
            ("s3://bucket/a/b/", "s3://bucket/a/b"),
        ] {
            let location: Location = text.parse().unwrap();
            assert_eq!(location.to_string(), shown);
            assert_eq!(format!("{location:?}"), format!("{shown:?}"));
        }
    }

    #[test]
    fn a_malformed_address_is_refused_without_being_quoted() {
        for text in [
            "",
            "redsi://:hunter2@db",
            "redis:/:hunter2@db",
            "redis://",
            "redis://:hunter2@db:port",
            "redis://:hunter2@db/first",
            "redis://me:1#hunter2@db",
            "redis://me:1/hunter2@db",
            "redis+cluster://:hunter2@a:1,",
            "redis+cluster://:hunter2@a:1/3",
            "redis+cluster://me:1/hunter2@a:1",
            "s3:bucket",
            "s3://",
            "s3://key:hunter2@bucket",
            "s3://bucket/../hunter2",
        ] {
            let error = text.parse::<Location>().expect_err(text);
            assert!(!format!("{error} {error:?}").contains("hunter2"), "{error}");
        }
    }
}
