//! The `bearertokenauth` and `basicauth` extensions, for clients and for servers.

mod basic;
mod bearer;
mod htpasswd;
mod secret_file;

pub use basic::BasicAuthFactory;
pub use bearer::BearerTokenAuthFactory;
use http::HeaderValue;
use sha2::{Digest, Sha256};
use subtle::ConstantTimeEq;

/// Takes the same time wherever the two differ, and whatever their lengths.
fn are_equal(left: impl AsRef<[u8]>, right: impl AsRef<[u8]>) -> bool {
    Sha256::digest(left).ct_eq(&Sha256::digest(right)).into()
}

/// What follows `scheme` in a header. An empty scheme gives the whole value.
fn after_scheme<'a>(header: &'a HeaderValue, scheme: &str) -> Option<&'a str> {
    let text = header.to_str().ok()?;
    if scheme.is_empty() {
        return Some(text);
    }
    text.split_once(' ').filter(|(given, _)| given.eq_ignore_ascii_case(scheme)).map(|(_, rest)| rest.trim())
}

fn sensitive(text: &str) -> Result<HeaderValue, String> {
    let mut value = HeaderValue::try_from(text)
        .map_err(|_| "the credentials have a character that no header can hold")?;
    value.set_sensitive(true);
    Ok(value)
}
