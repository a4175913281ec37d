use std::net::{IpAddr, SocketAddr};
use std::os::unix::fs::FileTypeExt;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use profcol_pipeline::{Component, Context, Invalid, StartError, Stop, async_trait, lock};
use tokio::net::{TcpListener, UnixListener};
use tokio::sync::watch;
use tokio::task::{JoinHandle, JoinSet};

use super::connection::Connections;
use super::{CommonSettings, Placement, Transport};
use crate::Stream;
use crate::tls::ServerTls;

/// Further clients wait in the kernel's backlog.
const MAX_CONNECTIONS: usize = 10_000;
/// How long requests under way may take once the server stops.
const GRACE: Duration = Duration::from_secs(10);

pub struct Server {
    endpoint: String,
    transport: Transport,
    connections: Arc<Connections>,
    running: Mutex<Option<(watch::Sender<bool>, JoinHandle<()>)>>,
}

enum Listener {
    Tcp(TcpListener),
    Unix(UnixListener),
}

impl Listener {
    async fn accept(&self) -> std::io::Result<(Stream, Option<IpAddr>)> {
        match self {
            Self::Unix(listener) => Ok((Box::new(listener.accept().await?.0), None)),
            Self::Tcp(listener) => {
                let (stream, peer) = listener.accept().await?;
                let _ = stream.set_nodelay(true);
                Ok((Box::new(stream), Some(peer.ip().to_canonical())))
            }
        }
    }
}

impl Server {
    pub(super) fn new(
        settings: &CommonSettings,
        placement: Placement<'_>,
        mut connections: Connections,
        context: &mut Context<'_>,
    ) -> Result<Self, Invalid> {
        if let Some(tls) = &settings.tls {
            connections.tls = Some(ServerTls::new(tls, &placement.key("tls"), context)?);
        }
        let endpoint = settings.endpoint.as_deref().unwrap_or(placement.default_endpoint).trim();
        let is_valid = settings.transport == Transport::Unix
            || !endpoint.contains('/')
                && endpoint.rsplit_once(':').is_some_and(|(_, port)| port.parse::<u16>().is_ok());
        let message = format!("expected HOST:PORT, such as {}", placement.default_endpoint);
        Invalid::unless(is_valid, &placement.key("endpoint"), message)?;
        Ok(Self::plain(endpoint, settings.transport, connections))
    }

    pub(super) fn plain(endpoint: &str, transport: Transport, connections: Connections) -> Self {
        Self {
            endpoint: endpoint.into(),
            transport,
            connections: connections.into(),
            running: Mutex::default(),
        }
    }

    pub fn endpoint(&self) -> &str {
        &self.endpoint
    }

    async fn bind(&self) -> std::io::Result<Listener> {
        let endpoint = &*self.endpoint;
        if self.transport == Transport::Unix {
            let is_socket =
                std::fs::symlink_metadata(endpoint).is_ok_and(|file| file.file_type().is_socket());
            if is_socket && tokio::net::UnixStream::connect(endpoint).await.is_err() {
                std::fs::remove_file(endpoint)?;
            }
            return UnixListener::bind(endpoint).map(Listener::Unix);
        }
        let mut addresses: Vec<SocketAddr> =
            match endpoint.strip_prefix(':').filter(|port| !port.contains(':')) {
                Some(port) => {
                    ["[::]", "0.0.0.0"].iter().flat_map(|any| format!("{any}:{port}").parse()).collect()
                }
                None => {
                    let mut found = crate::resolve(endpoint).await?;
                    found.sort_by_key(SocketAddr::is_ipv6);
                    found
                }
            };
        let unwanted =
            |address: &SocketAddr| if address.is_ipv6() { Transport::Tcp4 } else { Transport::Tcp6 };
        addresses.retain(|address| self.transport != unwanted(address));
        let mut result = Err(std::io::Error::other("it has no address"));
        for address in addresses {
            result = TcpListener::bind(address).await.map(Listener::Tcp);
            // Another address of the name would hide the clash from us and not from clients.
            if !matches!(&result, Err(error) if error.kind() != std::io::ErrorKind::AddrInUse) {
                break;
            }
        }
        result
    }
}

#[async_trait]
impl Component for Server {
    async fn start(&self) -> Result<(), StartError> {
        self.connections.tls.as_ref().map(ServerTls::current).transpose()?;
        let listener =
            self.bind().await.map_err(|error| format!("cannot listen on {}: {error}", self.endpoint))?;
        let (stop, stopping) = watch::channel(false);
        *lock(&self.running) =
            Some((stop, tokio::spawn(accept(listener, self.connections.clone(), stopping))));
        Ok(())
    }

    async fn stop(&self, _: Stop) {
        let Some((stop, task)) = lock(&self.running).take() else { return };
        stop.send_replace(true);
        let _ = task.await;
        if self.transport == Transport::Unix {
            let _ = std::fs::remove_file(&self.endpoint);
        }
    }
}

async fn accept(listener: Listener, connections: Arc<Connections>, mut stopping: watch::Receiver<bool>) {
    let mut open = JoinSet::new();
    loop {
        tokio::select! {
            _ = stopping.changed() => break,
            Some(_) = open.join_next() => {}
            accepted = listener.accept(), if open.len() < MAX_CONNECTIONS => match accepted {
                Ok((stream, peer)) => drop(open.spawn(connections.clone().serve(stream, peer, stopping.clone()))),
                Err(error) => {
                    tracing::warn!("cannot accept a connection: {error}");
                    tokio::time::sleep(Duration::from_millis(100)).await;
                }
            },
        }
    }
    drop(listener);
    let _ = tokio::time::timeout(GRACE, async { while open.join_next().await.is_some() {} }).await;
}
