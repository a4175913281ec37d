use http::header::{self, HeaderName};
use http::request::Parts;
use http::{HeaderMap, HeaderValue, Method};
use serde::{Deserialize, Serialize};

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub(super) struct Cors {
    allowed_origins: Vec<String>,
    allowed_headers: Vec<String>,
    exposed_headers: Vec<String>,
    max_age: u32,
}

/// A pattern has at most one `*`.
fn matches(pattern: &str, text: &str) -> bool {
    let (pattern, text) = (pattern.to_ascii_lowercase(), text.trim().to_ascii_lowercase());
    match pattern.split_once('*') {
        Some((start, end)) => text.strip_prefix(start).is_some_and(|rest| rest.ends_with(end)),
        None => pattern == text,
    }
}

impl Cors {
    pub fn is_preflight(head: &Parts) -> bool {
        head.method == Method::OPTIONS && head.headers.contains_key(header::ACCESS_CONTROL_REQUEST_METHOD)
    }

    fn allows_header(&self, name: &str) -> bool {
        let always = ["", "accept", "content-type", "x-requested-with"].into_iter();
        always.chain(self.allowed_headers.iter().map(String::as_str)).any(|pattern| matches(pattern, name))
    }

    pub fn headers_for(&self, head: &Parts) -> HeaderMap {
        let get = |name: HeaderName| {
            head.headers.get(name).and_then(|value| value.to_str().ok()).unwrap_or_default()
        };
        let (origin, asked) = (get(header::ORIGIN), get(header::ACCESS_CONTROL_REQUEST_HEADERS));
        let mut headers = HeaderMap::new();
        let mut set = |name, text: &str| {
            headers.extend(
                HeaderValue::try_from(text).ok().filter(|_| !text.is_empty()).map(|value| (name, value)),
            );
        };
        set(header::VARY, "Origin");
        if !origin.is_empty()
            && self.allowed_origins.iter().any(|pattern| matches(pattern, origin))
            && asked.split(',').all(|name| self.allows_header(name))
        {
            set(header::ACCESS_CONTROL_ALLOW_ORIGIN, origin);
            set(header::ACCESS_CONTROL_ALLOW_CREDENTIALS, "true");
            set(header::ACCESS_CONTROL_EXPOSE_HEADERS, &self.exposed_headers.join(", "));
            if Self::is_preflight(head) {
                set(header::ACCESS_CONTROL_ALLOW_METHODS, "GET, POST, HEAD");
                set(header::ACCESS_CONTROL_ALLOW_HEADERS, asked);
                set(
                    header::ACCESS_CONTROL_MAX_AGE,
                    &if self.max_age > 0 { self.max_age.to_string() } else { String::new() },
                );
            }
        }
        headers
    }
}
