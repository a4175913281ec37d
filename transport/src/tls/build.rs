//! From settings and PEM text to rustls's configurations.

use std::sync::{Arc, Mutex, OnceLock};

use profcol_config::Joined;
use profcol_pipeline::{Context, Invalid};
use rustls::crypto::{CryptoProvider, ring};
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};
use rustls::version::{TLS12, TLS13};
use rustls::{ClientConfig, ServerConfig, SupportedProtocolVersion};

use super::settings::{Common, Material};
use super::verify::{ClientVerifier, ServerVerifier};
use super::{ClientSettings, ClientTls, ServerSettings, ServerTls};

type Chain = Vec<CertificateDer<'static>>;
type Versions = Vec<&'static SupportedProtocolVersion>;

impl ClientTls {
    pub fn new(
        settings: &ClientSettings,
        alpn: &'static [&str],
        context: &mut Context<'_>,
    ) -> Result<Self, Invalid> {
        let Joined(own, common) = settings;
        let (provider, versions) = check(common, "tls", context)?;
        let skips = own.insecure_skip_verify;
        let build = move |common: &Common, material: &Material| {
            let mut roots = material.ca.as_deref().map(|pem| certificates(pem, "ca")).transpose()?;
            if roots.is_none() && !skips || common.include_system_ca_certs_pool {
                roots.get_or_insert_default().extend(rustls_native_certs::load_native_certs().certs);
            }
            let verifier = ServerVerifier::new(roots.filter(|_| !skips), provider.clone())?;
            let builder =
                ClientConfig::builder_with_provider(provider.clone()).with_protocol_versions(&versions);
            let builder =
                builder.map_err(explain)?.dangerous().with_custom_certificate_verifier(Arc::new(verifier));
            let mut config = match identity(material)? {
                Some((chain, key)) => builder.with_client_auth_cert(chain, key).map_err(explain)?,
                None => builder.with_no_client_auth(),
            };
            config.alpn_protocols = alpn.iter().map(|name| name.as_bytes().into()).collect();
            Ok(config)
        };
        let (client_ca_file, loaded) = (String::new(), Mutex::default());
        Ok(Self { common: common.clone(), client_ca_file, build: Box::new(build), loaded })
    }
}

impl ServerTls {
    /// `section` is the path of the `tls` key, for messages.
    pub fn new(settings: &ServerSettings, section: &str, context: &mut Context<'_>) -> Result<Self, Invalid> {
        let Joined(own, common) = settings;
        let (provider, versions) = check(common, section, context)?;
        let has_certificate = !common.cert_file.is_empty() || !common.cert_pem.expose().is_empty();
        Invalid::unless(
            has_certificate,
            section,
            "a server needs cert_file and key_file, or cert_pem and key_pem",
        )?;
        if common.has_ca() && own.client_ca_file.is_empty() {
            context.warn(
                section,
                "a server does not use ca_file or ca_pem; client_ca_file makes it check clients",
            );
        }
        let (keeps_first_ca, first_ca) = (own.client_ca_file_reload == Some(false), OnceLock::new());
        let build = move |common: &Common, material: &Material| {
            let builder =
                ServerConfig::builder_with_provider(provider.clone()).with_protocol_versions(&versions);
            let builder = builder.map_err(explain)?;
            let first = first_ca.get_or_init(|| material.client_ca.clone());
            let builder = match if keeps_first_ca { first } else { &material.client_ca } {
                None => builder.with_no_client_auth(),
                Some(pem) => {
                    let mut roots = certificates(pem, "client_ca")?;
                    if common.include_system_ca_certs_pool {
                        roots.extend(rustls_native_certs::load_native_certs().certs);
                    }
                    builder.with_client_cert_verifier(Arc::new(ClientVerifier::new(roots, provider.clone())?))
                }
            };
            let (chain, key) = identity(material)?.ok_or("a server needs a certificate")?;
            let mut config = builder.with_single_cert(chain, key).map_err(explain)?;
            config.alpn_protocols = vec![b"h2".into(), b"http/1.1".into()];
            Ok(config)
        };
        let (client_ca_file, loaded) = (own.client_ca_file.clone(), Mutex::default());
        Ok(Self { common: common.clone(), client_ca_file, build: Box::new(build), loaded })
    }
}

fn explain(error: rustls::Error) -> String {
    match error {
        rustls::Error::InconsistentKeys(_) => "the TLS key does not belong to the certificate".to_owned(),
        other => format!("cannot set up TLS: {other}"),
    }
}

fn certificates(pem: &[u8], stem: &str) -> Result<Chain, String> {
    let chain = CertificateDer::pem_slice_iter(pem).collect::<Result<Chain, _>>().ok();
    chain
        .filter(|chain| !chain.is_empty())
        .ok_or_else(|| format!("tls.{stem}_file holds no certificate in PEM form"))
}

fn identity(material: &Material) -> Result<Option<(Chain, PrivateKeyDer<'static>)>, String> {
    let (Some(cert), Some(key)) = (&material.cert, &material.key) else { return Ok(None) };
    let key = PrivateKeyDer::from_pem_slice(key)
        .map_err(|_| "tls.key_file holds no unencrypted key in PEM form")?;
    Ok(Some((certificates(cert, "cert")?, key)))
}

/// Checks what can be checked without the files.
fn check(
    common: &Common,
    section: &str,
    context: &mut Context<'_>,
) -> Result<(Arc<CryptoProvider>, Versions), Invalid> {
    let key = |name: &str| format!("{section}.{name}");
    let given = |stem: &str, file: &str, pem: &str| {
        let message = format!("give {stem}_file or {stem}_pem, not both");
        Invalid::unless(file.is_empty() || pem.is_empty(), &key(&format!("{stem}_pem")), message)?;
        Ok(!file.is_empty() || !pem.is_empty())
    };
    given("ca", &common.ca_file, common.ca_pem.expose())?;
    let has_cert = given("cert", &common.cert_file, common.cert_pem.expose())?;
    let has_key = given("key", &common.key_file, common.key_pem.expose())?;
    Invalid::unless(has_cert == has_key, section, "give both a certificate and its key, or neither")?;

    let minor = |name, text: &str, default| match ["1.0", "1.1", "1.2", "1.3"].iter().position(|v| *v == text)
    {
        None if !text.is_empty() => Err(Invalid::new(&key(name), "expected 1.2 or 1.3")),
        found => Ok(found.unwrap_or(default)),
    };
    let allowed =
        minor("min_version", &common.min_version, 2)?..=minor("max_version", &common.max_version, 3)?;
    if *allowed.start() < 2 {
        context.warn(&key("min_version"), "profcol has no TLS before 1.2, and starts there");
    }
    let versions: Versions = [(2, &TLS12), (3, &TLS13)]
        .into_iter()
        .filter(|(minor, _)| allowed.contains(minor))
        .map(|v| v.1)
        .collect();
    Invalid::unless(!versions.is_empty(), &key("max_version"), "it leaves neither TLS 1.2 nor 1.3")?;

    #[allow(deprecated, reason = "ring has no post-quantum key exchange, but builds without CMake")]
    let mut provider = ring::default_provider();
    // As in Go, the list of suites does not apply to TLS 1.3.
    let name_of =
        |suite: &rustls::SupportedCipherSuite| format!("{:?}", suite.suite()).replace("TLS13_", "TLS_");
    let listed =
        choose(&provider.cipher_suites, name_of, &common.cipher_suites, &key("cipher_suites"), context)?;
    provider.cipher_suites.retain(|suite| suite.tls13().is_some() || listed.contains(suite));
    let name_of = |group: &&dyn rustls::crypto::SupportedKxGroup| {
        format!("{:?}", group.name()).replace("secp", "P").replace("r1", "")
    };
    provider.kx_groups =
        choose(&provider.kx_groups, name_of, &common.curve_preferences, &key("curve_preferences"), context)?;
    Ok((Arc::new(provider), versions))
}

/// Those of `known` that `wanted` names, in its order, or all of them if it is empty.
fn choose<T: Copy>(
    known: &[T],
    name_of: impl Fn(&T) -> String,
    wanted: &[String],
    key: &str,
    context: &mut Context<'_>,
) -> Result<Vec<T>, Invalid> {
    let mut chosen = if wanted.is_empty() { known.to_vec() } else { Vec::new() };
    for name in wanted {
        match known.iter().find(|each| name_of(each) == *name) {
            Some(found) => chosen.push(*found),
            None => context.warn(key, format!("profcol does not have `{name}`, and leaves it out")),
        }
    }
    let names: Vec<_> = known.iter().map(name_of).collect();
    Invalid::unless(
        !chosen.is_empty(),
        key,
        format!("profcol has none of these; it has {}", names.join(", ")),
    )?;
    Ok(chosen)
}
