//! When a call to the hub is made again, and after what pause.

use std::time::Duration;

use chrono::{DateTime, Utc};
use reqwest::header::{HeaderMap, RETRY_AFTER};
use reqwest::{Response, StatusCode};

/// The first backoff. It doubles with each retry.
const FIRST_PAUSE: Duration = Duration::from_millis(250);
/// The hub counts requests over five minutes. A longer wait is an outage, which the user should hear of.
const LONGEST_PAUSE: Duration = Duration::from_secs(310);

/// The pause before a call is repeated that has been retried `retries` times, or none if `outcome` is final.
pub(super) fn pause(outcome: &reqwest::Result<Response>, retries: u32) -> Option<Duration> {
    let (most_retries, asked) = match outcome {
        Ok(response) if is_transient(response.status()) => (5, retry_after(response.headers())),
        // A 404 with no error code may be a proxy's passing fault or a mirror's "no such file", so it gets one retry.
        Ok(response) if response.status() == StatusCode::NOT_FOUND => {
            (u32::from(!response.headers().contains_key("x-error-code")), None)
        }
        Err(error) if !error.is_timeout() => (2, None),
        _ => (0, None),
    };
    (retries < most_retries).then(|| asked.unwrap_or(FIRST_PAUSE * (1 << retries))).filter(|it| *it <= LONGEST_PAUSE)
}

/// Whether the same call may succeed later.
pub(super) fn is_transient(status: StatusCode) -> bool {
    matches!(status.as_u16(), 408 | 429 | 500..)
}

/// The pause that the server asks for: `Retry-After`, in seconds or as a date, or else the `t` of the hub's `RateLimit:
/// "api";r=0;t=55`.
fn retry_after(headers: &HeaderMap) -> Option<Duration> {
    let text = |name: &str| headers.get(name)?.to_str().ok();
    let seconds = |text: &str| text.trim().parse().ok().map(Duration::from_secs);
    let date = |text: &str| {
        let date = DateTime::parse_from_rfc2822(text).ok()?;
        Some(date.signed_duration_since(Utc::now()).to_std().unwrap_or_default())
    };
    let limit = || {
        let mut parameters = text("ratelimit")?.split(';').map(str::trim);
        parameters.find(|it| *it == "r=0").and(seconds(parameters.find_map(|it| it.strip_prefix("t="))?))
    };
    text(RETRY_AFTER.as_str()).and_then(|text| seconds(text).or_else(|| date(text))).or_else(limit)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_pause_is_read_in_each_form_that_hubs_write() {
        let asked = |name: &'static str, value: &str| {
            let headers = HeaderMap::from_iter([(name.try_into().unwrap(), value.try_into().unwrap())]);
            retry_after(&headers).map(|pause| pause.as_secs())
        };
        assert_eq!(asked("retry-after", "7"), Some(7));
        assert_eq!(asked("retry-after", "Sun, 06 Nov 1994 08:49:37 GMT"), Some(0));
        assert!(asked("retry-after", "Fri, 01 Jan 2100 00:00:00 GMT").unwrap() > LONGEST_PAUSE.as_secs());
        assert_eq!(asked("retry-after", "-1"), None);
        assert_eq!(asked("ratelimit", "\"resolvers\";r=0;t=55"), Some(55));
        assert_eq!(asked("ratelimit", "\"resolvers\";r=12;t=55"), None);
    }
}
