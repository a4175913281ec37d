//! What an authentication extension provides to clients and to servers.

use std::sync::Arc;

use futures_util::future::BoxFuture;
use http::{HeaderMap, HeaderName, HeaderValue};
use profcol_config::ComponentId;
use profcol_pipeline::{Context, Invalid};

/// Gives the header that a client adds to each request.
pub struct Credentials(pub Box<dyn Fn() -> Result<(HeaderName, HeaderValue), String> + Send + Sync>);

/// Tells whether a request's headers let it in.
pub struct Authenticator(pub Box<dyn Fn(&HeaderMap) -> Verdict + Send + Sync>);

type Verdict = BoxFuture<'static, bool>;

pub(crate) fn find<T: Send + Sync + 'static>(
    id: Option<&ComponentId>,
    side: &str,
    context: &Context<'_>,
) -> Result<Option<Arc<T>>, Invalid> {
    let missing = |id| {
        let message = format!("`{id}` is not in service.extensions, or does not authenticate {side}");
        Invalid::new("auth.authenticator", message)
    };
    id.map(|id| context.extension(id).ok_or_else(|| missing(id))).transpose()
}
