//! An S3 bucket as a store. An object is `PREFIX/KEY/PART.kv`, so one listing gives a page's parts.

use std::io;
use std::time::Duration;

use async_trait::async_trait;
use baton_hicache::{Owner, PageKey};
use bytes::Bytes;
use futures_util::future::try_join_all;
use futures_util::stream::{BoxStream, StreamExt};
use object_store::aws::{AmazonS3, AmazonS3Builder, AmazonS3ConfigKey};
use object_store::client::{
    HttpClient, HttpConnector, HttpError, HttpErrorKind, HttpRequest, HttpResponse, HttpService,
};
use object_store::path::Path;
use object_store::{BackoffConfig, ClientOptions, ObjectStore, ObjectStoreExt, RetryConfig};
use url::Url;

use super::{Recency, Store, page_name, parse_page_name};
use crate::StorageError;
use crate::location::Variables;
use crate::part::Part;

const OBJECT_SUFFIX: &str = ".kv";
/// Retries are brief, because computing a page is soon quicker than waiting for it.
const RETRIES: RetryConfig = RetryConfig {
    backoff: BackoffConfig {
        init_backoff: Duration::from_millis(10),
        max_backoff: Duration::from_millis(100),
        base: 2.,
    },
    max_retries: 2,
    retry_timeout: Duration::from_secs(1),
};

pub(super) struct S3 {
    bucket: AmazonS3,
    prefix: Path,
}

impl S3 {
    pub fn new(
        bucket: &str,
        prefix: &Path,
        variables: &Variables,
        max_object_bytes: usize,
    ) -> Result<Self, StorageError> {
        let builder = settings(variables).map_err(|problem| StorageError::Settings(problem.into()))?;
        // A redirect would take a signed request to a host that the operator never named.
        let client = reqwest::Client::builder().redirect(reqwest::redirect::Policy::none()).build();
        let client = client.map_err(|error| StorageError::Settings(causes(&error)))?;
        let bucket = builder
            .with_bucket_name(bucket)
            .with_retry(RETRIES)
            // Not every server that speaks S3 has the bulk call.
            .with_disable_bulk_delete(true)
            .with_http_connector(Http { client, max_body_bytes: max_object_bytes })
            .build()
            .map_err(|error| StorageError::Settings(error.to_string()))?;
        Ok(Self { bucket, prefix: prefix.clone() })
    }

    fn object_path(&self, key: &PageKey, part: &Part) -> Path {
        self.prefix.clone().join(page_name(key)).join(format!("{part}{OBJECT_SUFFIX}"))
    }

    fn parse_path(&self, path: &Path) -> Option<(PageKey, Part)> {
        let [page, file] = &path.prefix_match(&self.prefix)?.collect::<Vec<_>>()[..] else { return None };
        Some((parse_page_name(page.as_ref())?, Part::parse(file.as_ref().strip_suffix(OBJECT_SUFFIX)?)?))
    }

    async fn parts(&self, page: String) -> io::Result<Vec<Part>> {
        let listing = self.bucket.list_with_delimiter(Some(&self.prefix.clone().join(page))).await?;
        Ok(listing.objects.iter().filter_map(|object| Some(self.parse_path(&object.location)?.1)).collect())
    }
}

/// Reads the `AWS_*` variables. It refuses values that the client would reject only when it signs a request. It also
/// refuses settings with no source of keys, for which the client would try a cloud's metadata address unasked.
fn settings(variables: &Variables) -> Result<AmazonS3Builder, &'static str> {
    use AmazonS3ConfigKey::*;
    let known = variables.iter().filter_map(|(name, value)| Some((name.to_ascii_lowercase().parse().ok()?, value)));
    let builder = known.fold(AmazonS3Builder::new(), |builder, (key, value)| builder.with_config(key, value));
    let get = |key| builder.get_config_value(&key);
    let is_word = |text: &str| text.bytes().all(|byte| byte.is_ascii_graphic() && !b"\"<>\\^`{|}".contains(&byte));
    let usable = |url: Url| matches!(url.scheme(), "http" | "https") && !url.authority().contains('@');
    let is_endpoint = |text: &str| is_word(text) && !text.contains(['?', '#']) && Url::parse(text).is_ok_and(usable);
    if get(S3Endpoint).or_else(|| get(Endpoint)).is_some_and(|endpoint| !is_endpoint(&endpoint)) {
        return Err("AWS_ENDPOINT_URL must be http://HOST[:PORT] or https://HOST[:PORT]");
    }
    if get(Region).is_some_and(|region| !region.chars().all(|c| c.is_ascii_alphanumeric() || "-_".contains(c))) {
        return Err("AWS_REGION must be letters, digits and hyphens");
    }
    if ![AccessKeyId, Token].into_iter().filter_map(get).all(|text| text.bytes().all(|byte| byte.is_ascii_graphic())) {
        return Err("AWS_ACCESS_KEY_ID and AWS_SESSION_TOKEN must be ASCII, with no spaces or line ends");
    }
    let sources: [&[AmazonS3ConfigKey]; 5] = [
        &[AccessKeyId, SecretAccessKey],
        &[WebIdentityTokenFile, RoleArn],
        &[ContainerCredentialsRelativeUri],
        &[ContainerCredentialsFullUri, ContainerAuthorizationTokenFile],
        &[MetadataEndpoint],
    ];
    if !sources.iter().any(|keys| keys.iter().all(|&key| get(key).is_some())) {
        return Err(
            "S3 has no keys; set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, or AWS_METADATA_ENDPOINT for an \
                    instance's role",
        );
    }
    Ok(builder)
}

#[async_trait]
impl Store for S3 {
    fn concurrency(&self) -> usize {
        16
    }

    async fn probe(&self) -> io::Result<()> {
        self.parts("probe".into()).await.map(drop)
    }

    async fn list(&self, keys: &[PageKey]) -> io::Result<Vec<Vec<Part>>> {
        try_join_all(keys.iter().map(|key| self.parts(page_name(key)))).await
    }

    async fn get(&self, key: &PageKey, part: &Part) -> io::Result<Option<Bytes>> {
        match self.bucket.get(&self.object_path(key, part)).await {
            Err(object_store::Error::NotFound { .. }) => Ok(None),
            found => Ok(Some(found?.bytes().await?)),
        }
    }

    async fn put(&self, key: &PageKey, part: &Part, object: Bytes, _: Recency, _: Owner) -> io::Result<bool> {
        self.bucket.put(&self.object_path(key, part), object.into()).await?;
        Ok(true)
    }

    async fn remove(&self, key: &PageKey, part: &Part) -> io::Result<()> {
        match self.bucket.delete(&self.object_path(key, part)).await {
            Err(object_store::Error::NotFound { .. }) => Ok(()),
            removed => Ok(removed?),
        }
    }

    /// S3 keeps no recency. A bucket is bounded by its lifecycle rules.
    async fn touch(&self, _: &[PageKey], _: Recency) -> io::Result<()> {
        Ok(())
    }

    fn walk(&self) -> BoxStream<'_, io::Result<Vec<(PageKey, Part)>>> {
        let batches = self.bucket.list(Some(&self.prefix)).ready_chunks(1000);
        Box::pin(batches.map(|batch| {
            let objects = batch.into_iter().collect::<Result<Vec<_>, _>>()?;
            Ok(objects.iter().filter_map(|object| self.parse_path(&object.location)).collect())
        }))
    }
}

/// The HTTP client under `object_store`. The crate's own would bring in an HTTP/2 stack, and accept a body of any size.
#[derive(Clone, Debug)]
struct Http {
    client: reqwest::Client,
    max_body_bytes: usize,
}

impl HttpConnector for Http {
    fn connect(&self, _: &ClientOptions) -> object_store::Result<HttpClient> {
        Ok(HttpClient::new(self.clone()))
    }
}

#[async_trait]
impl HttpService for Http {
    async fn call(&self, request: HttpRequest) -> Result<HttpResponse, HttpError> {
        // Every request of this store is idempotent, so every failure may be retried.
        let failed =
            |error: reqwest::Error| HttpError::new_boxed(HttpErrorKind::Request, causes(&error.without_url()).into());
        let request = request.map(reqwest::Body::wrap).try_into().map_err(failed)?;
        let mut answer = self.client.execute(request).await.map_err(failed)?;
        let mut body = Vec::with_capacity((answer.content_length().unwrap_or(0) as usize).min(self.max_body_bytes));
        while body.len() < self.max_body_bytes
            && let Some(chunk) = answer.chunk().await.map_err(failed)?
        {
            body.extend_from_slice(&chunk);
        }
        if !answer.status().is_success() {
            body = error_code(&body).into();
        }
        let mut response = HttpResponse::new(body.into());
        *response.status_mut() = answer.status();
        *response.headers_mut() = std::mem::take(answer.headers_mut());
        Ok(response)
    }
}

/// The only part of an error body that may be logged. The rest can quote the request, with its key id and its session
/// token.
fn error_code(body: &[u8]) -> &str {
    let code = str::from_utf8(body).ok().and_then(|text| text.split_once("<Code>")?.1.split_once("</Code>"));
    code.map(|(code, _)| code).filter(|code| code.len() < 64).unwrap_or_default()
}

/// Formats an error with all its sources, since `reqwest` names the cause last.
fn causes(error: &(dyn std::error::Error + 'static)) -> String {
    std::iter::successors(Some(error), |error| error.source()).map(ToString::to_string).collect::<Vec<_>>().join(": ")
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Checks the settings in `text`. No client is made, so nothing is sent.
    fn read(text: &str) -> Result<(), &'static str> {
        let pair = |word: &str| word.split_once('=').map(|(name, value)| (format!("AWS_{name}"), value.into()));
        settings(&text.split(' ').filter_map(pair).collect()).map(drop)
    }

    #[test]
    fn keys_are_fetched_only_from_a_source_that_the_environment_names() {
        for unnamed in ["", "REGION=a", "ACCESS_KEY_ID=a", "ROLE_ARN=a", "CONTAINER_CREDENTIALS_FULL_URI=a"] {
            assert!(read(unnamed).is_err_and(|problem| problem.contains("no keys")), "{unnamed}");
        }
        for named in [
            "ACCESS_KEY_ID=a SECRET_ACCESS_KEY=b",
            "ROLE_ARN=a WEB_IDENTITY_TOKEN_FILE=b",
            "CONTAINER_CREDENTIALS_RELATIVE_URI=/a",
            "CONTAINER_CREDENTIALS_FULL_URI=a CONTAINER_AUTHORIZATION_TOKEN_FILE=b",
            "METADATA_ENDPOINT=http://127.0.0.1",
        ] {
            assert_eq!(read(named), Ok(()), "{named}");
        }
    }

    #[test]
    fn a_setting_that_cannot_go_in_a_request_is_refused_by_name() {
        for (setting, name) in [
            ("ENDPOINT_URL=localhost:9000", "AWS_ENDPOINT_URL"),
            ("ENDPOINT_URL_S3=http://me:secret@localhost", "AWS_ENDPOINT_URL"),
            ("ENDPOINT_URL=http://localhost/<bucket>", "AWS_ENDPOINT_URL"),
            ("DEFAULT_REGION=a/b", "AWS_REGION"),
            ("SESSION_TOKEN=a\n", "AWS_SESSION_TOKEN"),
        ] {
            let problem = read(&format!("ACCESS_KEY_ID=a SECRET_ACCESS_KEY=b {setting}")).expect_err(setting);
            assert!(problem.contains(name), "{problem}");
        }
    }
}
