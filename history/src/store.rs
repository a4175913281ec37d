//! A directory or a bucket.

use std::fmt;
use std::ops::Range;
use std::path::PathBuf;
use std::sync::{Arc, LazyLock};
use std::time::Duration;

use bytes::Bytes;
use futures_util::{StreamExt, TryStreamExt, future, stream};
use object_store::aws::{AmazonS3Builder, AmazonS3ConfigKey as Key};
use object_store::local::LocalFileSystem;
use object_store::path::Path;
use object_store::prefix::PrefixStore;
use object_store::{ObjectMeta, ObjectStore, ObjectStoreExt, RetryConfig};
use profcol_config::Secret;
use serde::{Deserialize, Serialize};

use crate::layout::{Agent, Hour};
use crate::write::File;

const SCHEME: &str = "s3://";
/// It holds the footer of a large file, and all of a small one.
const TAIL_BYTES: u64 = 128 << 10;
const PARALLEL_REQUESTS: usize = 16;

/// What is not given here comes from the usual `AWS_` variables.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Location {
    pub directory: Option<PathBuf>,
    url: Option<String>,
    endpoint: Option<String>,
    region: Option<String>,
    access_key_id: Option<Secret>,
    secret_access_key: Option<Secret>,
}

impl Location {
    /// A URL or a directory.
    pub fn of(path: &std::path::Path) -> Self {
        match path.to_str().filter(|text| text.starts_with(SCHEME)) {
            Some(url) => Self { url: Some(url.to_owned()), ..Self::default() },
            None => Self { directory: Some(path.into()), ..Self::default() },
        }
    }

    /// Whether an input of a command is a history.
    pub fn is_at(path: &std::path::Path) -> bool {
        let mut names = path.read_dir().into_iter().flatten().flatten().map(|entry| entry.file_name());
        path.to_str().is_some_and(|it| it.starts_with(SCHEME))
            || names.any(|name| name.to_str().and_then(Hour::of_day).is_some())
    }

    /// A failure comes with its key.
    pub fn check(&self) -> Result<(), (&'static str, &'static str)> {
        let is_endpoint = |it: &String| {
            ["http://", "https://"].iter().any(|scheme| it.starts_with(scheme)) && !it.contains('@')
        };
        match (&self.directory, &self.url) {
            (Some(directory), None) if directory.as_os_str().is_empty() => Err(("directory", "is empty")),
            (Some(_), None) if *self != Self { directory: self.directory.clone(), ..Self::default() } => {
                Err(("directory", "takes no endpoint, region or keys"))
            }
            (Some(directory), None) if directory.to_string_lossy().contains("://") => {
                Err(("directory", "is a URL; only s3:// is known, as `url`"))
            }
            (Some(_), None) => Ok(()),
            (None, Some(_)) if self.bucket_and_prefix().is_none() => {
                Err(("url", "write it as s3://BUCKET/PREFIX"))
            }
            (None, Some(_)) if !self.endpoint.iter().all(is_endpoint) => {
                Err(("endpoint", "write it as https://HOST:PORT, without a password"))
            }
            (None, Some(_)) => Ok(()),
            _ => Err(("", "give either `directory` or `url`")),
        }
    }

    fn bucket_and_prefix(&self) -> Option<(&str, Path)> {
        let rest = self.url.as_ref()?.strip_prefix(SCHEME)?;
        let (bucket, prefix) = rest.split_once('/').unwrap_or((rest, ""));
        let is_name =
            !bucket.is_empty() && bucket.bytes().all(|it| it.is_ascii_alphanumeric() || b".-_".contains(&it));
        Some((bucket, Path::parse(prefix).ok()?)).filter(|_| is_name)
    }

    fn open_bucket(&self, retries: usize) -> Result<Arc<dyn ObjectStore>, String> {
        let (bucket, prefix) = self.bucket_and_prefix().ok_or("write it as s3://BUCKET/PREFIX")?;
        let given = [
            (Key::S3Endpoint, self.endpoint.as_deref()),
            (Key::Region, self.region.as_deref()),
            (Key::AccessKeyId, self.access_key_id.as_ref().map(Secret::expose)),
            (Key::SecretAccessKey, self.secret_access_key.as_ref().map(Secret::expose)),
        ];
        let given = given.into_iter().filter_map(|(key, value)| Some((key, value?.trim())));
        let builder =
            given.fold(AmazonS3Builder::from_env(), |builder, (key, value)| builder.with_config(key, value));
        let sources = [
            Key::AccessKeyId,
            Key::WebIdentityTokenFile,
            Key::ContainerCredentialsRelativeUri,
            Key::ContainerCredentialsFullUri,
        ];
        let may_ask_the_instance =
            std::env::var("AWS_EC2_METADATA_DISABLED").is_ok_and(|it| it.eq_ignore_ascii_case("false"));
        let has = |key: &Key| builder.get_config_value(key).is_some();
        // The library would ask the metadata address.
        let is_whole = has(&sources[0])
            || (has(&sources[1]) && has(&Key::RoleArn))
            || has(&sources[2])
            || (has(&sources[3]) && has(&Key::ContainerAuthorizationTokenFile));
        if !is_whole && !may_ask_the_instance {
            return Err("there are no credentials. Set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, or for the role of an \
                        EC2 instance AWS_EC2_METADATA_DISABLED=false".to_owned());
        }
        let endpoint =
            builder.get_config_value(&Key::S3Endpoint).or(builder.get_config_value(&Key::Endpoint));
        #[allow(deprecated, reason = "ring has no post-quantum key exchange, but builds without CMake")]
        let _ = rustls::crypto::ring::default_provider().install_default();
        let builder = builder
            .with_allow_http(endpoint.is_some_and(|it| it.starts_with("http://")))
            .with_retry(RetryConfig {
                max_retries: retries,
                retry_timeout: Duration::from_secs(10),
                ..RetryConfig::default()
            });
        Ok(Arc::new(PrefixStore::new(builder.with_bucket_name(bucket).build().map_err(describe)?, prefix)))
    }
}

impl fmt::Display for Location {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.directory {
            Some(directory) => directory.display().fmt(formatter),
            None => self.url.as_deref().unwrap_or_default().fmt(formatter),
        }
    }
}

/// A server's answer can repeat the key and the token that it was sent, so only its code is kept.
fn describe(error: object_store::Error) -> String {
    let causes = std::iter::successors(Some(&error as &dyn std::error::Error), |it| it.source());
    let (text, root) = (error.to_string(), causes.last().map(ToString::to_string).unwrap_or_default());
    match text.split_once('<') {
        Some((before, body)) => {
            let code = body.split_once("<Code>").and_then(|(_, rest)| rest.split('<').next());
            format!("{before}{}", code.unwrap_or_default())
        }
        None if text.contains(&root) => text,
        None => format!("{text}: {root}"),
    }
}

/// On a runtime of its own, so that it can be called from any thread.
fn run<T: Send + 'static>(
    work: impl Future<Output = object_store::Result<T>> + Send + 'static,
) -> Result<T, String> {
    static RUNTIME: LazyLock<std::io::Result<tokio::runtime::Runtime>> = LazyLock::new(|| {
        tokio::runtime::Builder::new_multi_thread()
            .worker_threads(1)
            .max_blocking_threads(4)
            .thread_name("history")
            .enable_all()
            .build()
    });
    let (reply, answer) = std::sync::mpsc::sync_channel(1);
    RUNTIME.as_ref().map_err(ToString::to_string)?.spawn(async move { reply.send(work.await) });
    answer.recv().map_err(|error| error.to_string())?.map_err(describe)
}

#[derive(Clone)]
pub(crate) struct Entry {
    pub path: Path,
    pub size: u64,
}

impl Entry {
    fn new(ObjectMeta { location, size, .. }: ObjectMeta) -> Self {
        Self { path: location, size }
    }

    pub fn name(&self) -> &str {
        self.path.filename().unwrap_or_default()
    }
}

/// A file, with its last bytes.
pub(crate) struct Opened<'a> {
    store: &'a Store,
    pub entry: &'a Entry,
    tail: Result<Bytes, String>,
}

impl Opened<'_> {
    pub fn fetch(&self, range: Range<u64>) -> Result<Bytes, String> {
        let tail = self.tail.as_ref()?;
        if let Some(start) = range.start.checked_sub(self.entry.size.saturating_sub(tail.len() as u64)) {
            return Ok(tail.slice(start as usize..(start + range.end - range.start) as usize));
        }
        let (objects, path) = (self.store.objects.clone(), self.entry.path.clone());
        run(async move { objects.get_range(&path, range).await })
    }
}

#[derive(Clone)]
pub struct Store {
    objects: Arc<dyn ObjectStore>,
    pub(crate) location: Location,
}

impl Store {
    /// A directory has to be there. A request to a bucket is tried again so many times.
    pub fn open(location: &Location, retries: usize) -> Result<Self, String> {
        let objects = match &location.directory {
            Some(directory) if !directory.is_dir() => return Err("there is no such directory".to_owned()),
            Some(directory) => {
                Arc::new(LocalFileSystem::new_with_prefix(directory).map_err(describe)?.with_fsync(true))
            }
            None => location.open_bucket(retries)?,
        };
        Ok(Self { objects, location: location.clone() })
    }

    /// The file is there whole, and durable, once this returns.
    pub fn put(&self, File { hour, name, bytes }: &File) -> Result<(), String> {
        let (objects, bytes, path) =
            (self.objects.clone(), bytes.clone(), Path::from(format!("{}/{name}", hour.folder())));
        run(async move { objects.put(&path, bytes.into()).await.map(drop) })
    }

    /// Writes an empty hidden file. Credentials that may not delete leave it there, where no reader sees it.
    pub fn try_writing(&self) -> Result<(), String> {
        let (objects, path) = (self.objects.clone(), Path::from(".profcol-doctor"));
        run(async move {
            objects.put(&path, Bytes::new().into()).await?;
            let _ = objects.delete(&path).await;
            Ok(())
        })
    }

    /// The names of the folders in one, and its files.
    pub(crate) fn list(&self, folder: &str) -> Result<(Vec<String>, Vec<Entry>), String> {
        let (objects, folder) = (self.objects.clone(), Path::from(folder));
        let found = run(async move { objects.list_with_delimiter(Some(&folder)).await })?;
        let folders =
            found.common_prefixes.iter().filter_map(|it| it.filename().map(str::to_owned)).collect();
        let mut files: Vec<_> =
            found.objects.into_iter().map(Entry::new).filter(|it| !it.name().starts_with('.')).collect();
        files.sort_by(|a, b| a.path.cmp(&b.path));
        Ok((folders, files))
    }

    /// The first hour of each day that has a folder, in order.
    pub(crate) fn days(&self) -> Result<Vec<Hour>, String> {
        let mut days: Vec<_> = self.list("")?.0.iter().filter_map(|name| Hour::of_day(name)).collect();
        days.sort_unstable();
        Ok(days)
    }

    pub(crate) fn hours_of(&self, day: Hour) -> Result<Vec<Hour>, String> {
        let mut hours: Vec<_> =
            self.list(&day.day_folder())?.0.iter().filter_map(|name| day.within_day(name)).collect();
        hours.sort_unstable();
        Ok(hours)
    }

    /// Oldest first. A bucket lists in order, so a whole fleet's files need not be gone through.
    pub(crate) fn files_of(&self, agent: &Agent, hour: Hour) -> Result<Vec<Entry>, String> {
        let (objects, folder, prefix) = (self.objects.clone(), Path::from(hour.folder()), agent.prefix());
        let mut files = match self.location.directory {
            Some(_) => self.list(&hour.folder())?.1,
            None => run(async move {
                let after = objects
                    .list_with_offset(Some(&folder), &folder.clone().join(&*prefix))
                    .map_ok(Entry::new);
                after
                    .try_take_while(|it| future::ready(Ok(it.name().starts_with(&prefix))))
                    .try_collect()
                    .await
            })?,
        };
        files.retain(|file| agent.owns(file.name()));
        Ok(files)
    }

    /// Their last bytes are fetched several at a time.
    pub(crate) fn open_each<'a>(&'a self, entries: &'a [Entry]) -> impl Iterator<Item = Opened<'a>> {
        entries.chunks(4 * PARALLEL_REQUESTS).flat_map(move |entries| {
            let (objects, wanted) = (self.objects.clone(), entries.to_vec());
            let tail_of = move |Entry { path, size }| {
                let objects = objects.clone();
                async move {
                    match size {
                        0 => Ok(Bytes::new()),
                        _ => objects
                            .get_range(&path, size.saturating_sub(TAIL_BYTES)..size)
                            .await
                            .map_err(describe),
                    }
                }
            };
            let tails = run(async move {
                Ok(stream::iter(wanted).map(tail_of).buffered(PARALLEL_REQUESTS).collect().await)
            });
            let tails: Vec<_> = tails.unwrap_or_else(|error| vec![Err(error); entries.len()]);
            entries.iter().zip(tails).map(move |(entry, tail)| Opened { store: self, entry, tail })
        })
    }

    pub(crate) fn delete(&self, entries: &[Entry]) -> Result<(), String> {
        let (objects, paths): (_, Vec<_>) =
            (self.objects.clone(), entries.iter().map(|it| Ok(it.path.clone())).collect());
        let ignore_absent = |result| {
            future::ready(if let Err(object_store::Error::NotFound { .. }) = result {
                None
            } else {
                Some(result)
            })
        };
        run(async move {
            objects
                .delete_stream(stream::iter(paths).boxed())
                .filter_map(ignore_absent)
                .try_for_each(|_| future::ready(Ok(())))
                .await
        })
    }
}
