//! `POST /v1/pprof`.

use http::{Method, StatusCode};
use profcol_pipeline::{Batch, async_trait};
use profcol_transport::grpc::Status;
use profcol_transport::server::{HttpHandler, HttpRequest, Response, status_for, text};

use crate::{Outlet, decode};

const PATH: &str = "/v1/pprof";

pub(crate) struct Handler(pub Outlet);

impl Handler {
    async fn take(&self, request: &mut HttpRequest) -> Result<(), Status> {
        let mut batch = Batch::from(decode(request.body().await?, request.limit()).await?);
        batch.client = request.client.clone();
        Ok(self.0.inlet.send(batch).await?)
    }
}

#[async_trait]
impl HttpHandler for Handler {
    async fn handle(&self, request: &mut HttpRequest) -> Response {
        if request.head.uri.path() != PATH {
            return text(StatusCode::NOT_FOUND, format!("POST profiles to {PATH}"));
        }
        if request.head.method != Method::POST {
            return text(StatusCode::METHOD_NOT_ALLOWED, "send a profile with POST");
        }
        match self.take(request).await {
            Ok(()) => text(StatusCode::NO_CONTENT, ""),
            Err(status) => {
                self.0.failures.add(1);
                text(status_for(&status), status.message)
            }
        }
    }
}
