//! Lines of `USER:HASH`, with the hashes that Apache's `htpasswd` writes.

use base64::Engine;
use md5::{Digest, Md5};
use sha_crypt::{PasswordVerifier, ShaCrypt};
use sha1::Sha1;

use crate::are_equal;

#[derive(Clone, Copy)]
enum Scheme {
    Bcrypt,
    Md5(&'static str),
    Sha2,
    Sha1,
    Plain,
}

fn scheme(hash: &str) -> Option<Scheme> {
    let starts = |prefixes: &[&str]| prefixes.iter().any(|prefix| hash.starts_with(prefix));
    Some(match () {
        () if starts(&["$2a$", "$2b$", "$2x$", "$2y$"]) => Scheme::Bcrypt,
        () if starts(&["$apr1$"]) => Scheme::Md5("$apr1$"),
        () if starts(&["$1$"]) => Scheme::Md5("$1$"),
        () if starts(&["$5$", "$6$"]) => Scheme::Sha2,
        () if starts(&["{SHA}"]) => Scheme::Sha1,
        // Read as plain text, an unknown hash would be its own password.
        () if starts(&["{SSHA}"]) || (starts(&["$"]) && hash.matches('$').count() > 2) => return None,
        () => Scheme::Plain,
    })
}

fn entries(text: &str) -> impl Iterator<Item = (usize, Option<(&str, &str)>)> {
    let lines =
        (1..).zip(text.lines().map(str::trim)).filter(|(_, line)| !line.is_empty() && !line.starts_with('#'));
    lines.map(|(number, line)| (number, line.split_once(':')))
}

pub(crate) fn check(text: &str) -> Result<(), String> {
    match entries(text).find(|(_, entry)| entry.and_then(|(_, hash)| scheme(hash)).is_none()) {
        Some((number, _)) => {
            Err(format!("line {number} is not USER:HASH with bcrypt, MD5, SHA or plain text"))
        }
        None => Ok(()),
    }
}

pub(crate) fn find<'a>(text: &'a str, user: &str) -> Option<&'a str> {
    entries(text)
        .filter_map(|(_, entry)| entry)
        .filter(|(name, _)| *name == user)
        .last()
        .map(|(_, hash)| hash)
}

pub(crate) fn verify(password: &str, hash: &str) -> bool {
    match scheme(hash) {
        Some(Scheme::Bcrypt) => bcrypt::verify(password, hash).unwrap_or(false),
        Some(Scheme::Md5(magic)) => hash[magic.len()..]
            .split_once('$')
            .is_some_and(|(salt, digest)| are_equal(md5_crypt(password.as_bytes(), magic, salt), digest)),
        Some(Scheme::Sha2) => ShaCrypt::default().verify_password(password.as_bytes(), hash).is_ok(),
        Some(Scheme::Sha1) => are_equal(
            format!("{{SHA}}{}", base64::engine::general_purpose::STANDARD.encode(Sha1::digest(password))),
            hash,
        ),
        Some(Scheme::Plain) => are_equal(password, hash.strip_prefix("{PLAIN}").unwrap_or(hash)),
        None => false,
    }
}

/// `htpasswd`'s default, which no maintained crate has.
fn md5_crypt(password: &[u8], magic: &str, salt: &str) -> Vec<u8> {
    const DIGITS: &[u8; 64] = b"./0123456789ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz";
    let md5 = |parts: &[&[u8]]| <[u8; 16]>::from(Md5::digest(parts.concat()));
    let salt = salt.as_bytes();
    let filler: Vec<u8> = md5(&[password, salt, password]).into_iter().cycle().take(password.len()).collect();
    let halvings = std::iter::successors(Some(password.len()), |length| Some(length / 2))
        .take_while(|length| *length > 0);
    let bits: Vec<u8> = halvings.map(|length| if length % 2 == 1 { 0 } else { password[0] }).collect();
    let mut digest = md5(&[password, magic.as_bytes(), salt, &filler, &bits]);
    for round in 0..1000 {
        let (first, last) = if round % 2 == 1 { (password, &digest[..]) } else { (&digest[..], password) };
        digest = md5(&[
            first,
            if round % 3 == 0 { &[] } else { salt },
            if round % 7 == 0 { &[] } else { password },
            last,
        ]);
    }
    let groups: [&[usize]; 6] = [&[0, 6, 12], &[1, 7, 13], &[2, 8, 14], &[3, 9, 15], &[4, 10, 5], &[11]];
    let spell = |group: &[usize]| {
        let number = group.iter().fold(0, |number, position| number << 8 | usize::from(digest[*position]));
        (0..=group.len()).map(move |place| DIGITS[number >> (6 * place) & 63])
    };
    groups.into_iter().flat_map(spell).collect()
}

#[cfg(test)]
mod tests {
    use std::process::Command;

    use super::*;

    #[test]
    fn hashes_that_openssl_makes_admit_their_password_alone() {
        for (flag, password) in [
            ("-apr1", "a"),
            ("-apr1", "a password of over 16 bytes"),
            ("-1", "pä:ß"),
            ("-5", "x"),
            ("-6", "y"),
        ] {
            let output = Command::new("openssl")
                .args(["passwd", flag, "-salt", "NaClNaCl", password])
                .output()
                .unwrap();
            let hash = String::from_utf8(output.stdout).unwrap();
            assert!(
                verify(password, hash.trim())
                    && !verify("other", hash.trim())
                    && !verify(hash.trim(), hash.trim()),
                "{hash}"
            );
        }
    }

    #[test]
    fn the_other_schemes() {
        let bcrypt =
            bcrypt::hash_with_salt("abc", 4, [7; 16]).unwrap().format_for_version(bcrypt::Version::TwoY);
        for hash in [&bcrypt, "{SHA}qZk+NkcGgWq6PiVxeFDCbJzQ2J0=", "abc"] {
            assert!(verify("abc", hash) && !verify("abd", hash), "{hash}");
        }
        assert!(check("# users\r\nme:abc\r\nyou:$argon2id$v=19$x").unwrap_err().starts_with("line 3 "));
    }
}
