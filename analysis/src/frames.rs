//! Which frames people are shown: all, or those of their language and of the libraries that it calls.

use std::sync::Arc;

use foldhash::HashMap;
use profcol_model::{
    Dictionary, LocationIndex, MappingIndex, Profiles, Sample, incomplete_reason, is_unnamed, keys,
};

/// Interpreters, VMs and their launchers, without versions and extensions.
const RUNTIMES: [&str; 21] = [
    "python",
    "libpython",
    "java",
    "libjli",
    "libjvm",
    "node",
    "libnode",
    "ruby",
    "libruby",
    "php",
    "libphp",
    "opcache",
    "perl",
    "libperl",
    "beam",
    "dotnet",
    "libcoreclr",
    "libhostfxr",
    "libhostpolicy",
    "luajit",
    "libluajit",
];
/// A runtime calls these for itself, and so does any other library.
const SYSTEM_LIBRARIES: [&str; 9] =
    ["libc", "libm", "libpthread", "libdl", "libstdc++", "libgcc_s", "ld", "linux", "[vdso]"];
const KERNELS: [&str; 2] = ["vmlinux", "[kernel"];
/// Node.js has OpenSSL, zlib and more inside it. They are C, and its own code is C++ or starts so.
const OF_NODE: [&str; 7] = ["Builtins_", "uv_", "napi_", "operator ", "PushAllRegisters", "main", "_start"];
/// For formats that do not say what a frame is.
const KINDS_BY_EXTENSION: [(&str, &[&str]); 7] = [
    ("cpython", &["py"]),
    ("v8js", &["js", "mjs", "cjs", "ts"]),
    ("jvm", &["java", "kt", "scala"]),
    ("ruby", &["rb"]),
    ("php", &["php"]),
    ("perl", &["pl", "pm"]),
    ("luajit", &["lua"]),
];

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Frames {
    /// A runtime's machinery counts for the frame that it serves, and a wait for the code that has asked for it.
    #[default]
    Language,
    All,
}

impl std::str::FromStr for Frames {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        match text {
            "language" => Ok(Self::Language),
            "all" => Ok(Self::All),
            _ => Err(format!("the frames are `language` or `all`, and not `{text}`")),
        }
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Role {
    Language,
    /// Generated code that is no function of the program.
    Stub,
    Runtime,
    /// A library inside a runtime's file.
    Bundled,
    System,
    Native(MappingIndex),
    Kernel,
    /// It says that frames are missing.
    Marker,
}

/// The value of `profile.frame.type`, or what the frame's files suggest.
pub(crate) fn kind_of(dictionary: &Dictionary, index: LocationIndex) -> &str {
    let location = dictionary.location(index);
    let stated = dictionary.find(location.attributes, keys::FRAME_TYPE).and_then(|kind| kind.as_str());
    stated.unwrap_or_else(|| {
        let binary = binary_of(dictionary, location.mapping);
        let source = location.lines.first().map(|line| dictionary.function(line.function).filename);
        let extension =
            source.and_then(|file| dictionary.string(file).rsplit('.').next()).unwrap_or_default();
        match KINDS_BY_EXTENSION.iter().find(|(_, extensions)| extensions.contains(&extension)) {
            Some((kind, _)) => kind,
            None if KERNELS.iter().any(|name| binary.starts_with(name)) => keys::FRAME_KERNEL,
            None => "",
        }
    })
}

fn binary_of(dictionary: &Dictionary, mapping: MappingIndex) -> &str {
    dictionary.string(dictionary.mapping(mapping).filename).rsplit('/').next().unwrap_or_default()
}

/// It goes by little more than names, so that a profile folds alike in each format.
fn role_of(dictionary: &Dictionary, index: LocationIndex) -> Role {
    let (mapping, kind) = (dictionary.location(index).mapping, kind_of(dictionary, index));
    let (binary, Some(frame)) = (binary_of(dictionary, mapping), dictionary.frames_at(index).next_back())
    else {
        return Role::Marker;
    };
    let name = &*frame.name;
    let stem = binary.split(|it: char| it.is_ascii_digit() || ".-".contains(it)).next().unwrap_or_default();
    match kind {
        keys::FRAME_KERNEL => Role::Kernel,
        _ if incomplete_reason(name).is_some() => Role::Marker,
        "" | keys::FRAME_NATIVE | keys::FRAME_GO if !binary.is_empty() => match stem {
            "node" | "libnode"
                if !is_unnamed(name)
                    && !name.contains("::")
                    && !OF_NODE.iter().any(|it| name.starts_with(it)) =>
            {
                Role::Bundled
            }
            _ if RUNTIMES.contains(&stem) => Role::Runtime,
            _ if SYSTEM_LIBRARIES.contains(&stem) => Role::System,
            _ => Role::Native(mapping),
        },
        _ if !frame.file.is_empty() || name.starts_with("[unknown") => Role::Language,
        _ if name.starts_with('[') || is_unnamed(name) => Role::Marker,
        _ if name.contains(['.', ':', '#']) || name.starts_with("new ") => Role::Language,
        _ => Role::Stub,
    }
}

/// The kernel's frames of these types are the same whoever has asked, and would hide that.
pub(crate) fn always_ends_alike(kind: &str) -> bool {
    [keys::OFF_CPU, keys::NETWORK_SENT, keys::NETWORK_RECEIVED].contains(&kind)
}

/// Folds the stacks of one dictionary.
#[derive(Default)]
pub(crate) struct Folder {
    /// By location.
    known: Vec<Option<Role>>,
    roles: Vec<Role>,
    kept: Vec<LocationIndex>,
}

impl Folder {
    /// Leaf first. A stack without a language's frames keeps its runtime, as a collector's threads have nothing else.
    pub fn fold(
        &mut self,
        dictionary: &Dictionary,
        stack: &[LocationIndex],
        ends_alike: bool,
    ) -> &[LocationIndex] {
        let Self { known, roles, kept } = self;
        known.resize(dictionary.location_addresses.len(), None);
        roles.clear();
        roles.extend(
            stack.iter().map(|it| *known[it.position()].get_or_insert_with(|| role_of(dictionary, *it))),
        );
        // Modules of the kernel are known as such only by lying inside it.
        let in_kernel = roles.iter().rposition(|role| *role == Role::Kernel).map_or(0, |last| last + 1);
        let user = &roles[in_kernel..];
        // A runtime that is linked into a program, or has another name, is what calls the language's frames.
        let host = user.windows(2).find(|pair| matches!(pair, [Role::Language, Role::Native(_)]));
        let runtime =
            if user.contains(&Role::Runtime) { Some(Role::Runtime) } else { host.map(|pair| pair[1]) };
        let runtime = runtime.filter(|_| user.contains(&Role::Language));

        kept.clear();
        let mut is_in_library = false;
        for (location, role) in stack[in_kernel..].iter().zip(user).rev() {
            is_in_library = match role {
                Role::Native(_) | Role::Bundled => Some(*role) != runtime,
                Role::System => is_in_library,
                _ => false,
            };
            let stays = runtime.is_none() || is_in_library || matches!(role, Role::Language | Role::Marker);
            kept.extend(stays.then_some(location));
        }
        if !ends_alike || kept.is_empty() {
            kept.extend(stack[..in_kernel].iter().rev());
        }
        kept.reverse();
        kept
    }
}

/// Leaves only what [`Frames::Language`] shows. Every sample keeps its values.
pub fn keep_language_frames(batch: &mut Profiles) {
    let (mut folder, mut stacks) = (Folder::default(), HashMap::default());
    batch.edit_profiles(|_, _, profile, builder| {
        let ends_alike = always_ends_alike(builder.dictionary().string(profile.sample_type.kind));
        let folded = profile.samples.iter().map(|sample| {
            let stack = *stacks.entry((sample.stack, ends_alike)).or_insert_with(|| {
                let dictionary = builder.dictionary();
                let kept = folder.fold(dictionary, dictionary.stack(sample.stack), ends_alike);
                builder.stack(kept)
            });
            Sample { stack, ..sample }
        });
        profile.samples = Arc::new(folded.collect());
    });
}

#[cfg(test)]
mod tests {
    use profcol_model::{DictionaryBuilder, Function, Line, Location, Mapping};

    use super::*;

    /// From the root, as `NAME@BINARY`, `NAME=SOURCE` or `NAME`.
    fn folded(stack: &str, ends_alike: bool) -> String {
        let mut builder = DictionaryBuilder::default();
        let mut location = |text: &str| {
            let (text, binary) = text.split_once('@').unwrap_or((text, ""));
            let (name, file) = text.split_once('=').unwrap_or((text, ""));
            let [name, filename, binary] = [name, file, binary].map(|text| builder.string(text));
            let function = builder.function(Function { name, filename, ..Function::default() });
            let mapping = builder.mapping(Mapping { filename: binary, ..Mapping::default() });
            builder.location(Location {
                mapping,
                lines: &[Line { function, ..Line::default() }],
                ..Location::default()
            })
        };
        let stack: Vec<_> = stack.rsplit(';').map(&mut location).collect();
        let (dictionary, mut folder) = (builder.dictionary(), Folder::default());
        let kept = folder.fold(dictionary, &stack, ends_alike).iter().rev();
        kept.flat_map(|it| dictionary.frames_at(*it)).map(|frame| frame.name).collect::<Vec<_>>().join(";")
    }

    #[test]
    fn machinery_goes_and_libraries_stay() {
        for (stack, expected) in [
            (
                "_start@python3.12;start@libc.so.6;eval@libpython3.12.so;f=a.py;dealloc@libpython3.12.so;free@libc.so.6",
                "f",
            ),
            (
                "eval@python3;f=a.py;call@python3;deflate@libz.so.1;memcpy@libc.so.6;fault@vmlinux",
                "f;deflate;memcpy;fault",
            ),
            ("main@nginx;eval@libpython3.9.so;f=a.py", "main;f"),
            ("main@renamed;eval@renamed;f=a.py;call@renamed;sum@numpy.so", "f;sum"),
            (
                "call@libjvm.so;call_stub;A.b=A.java;A$$Lambda.run;[unmounted frames];vtable stub",
                "A.b;A$$Lambda.run;[unmounted frames]",
            ),
            ("uv_run@node;f=a.js;(builtin);node::Hash@node;SHA256@node;memset@libc.so.6", "f;SHA256;memset"),
            ("[incomplete: too deep];eval@python3;f=a.py", "[incomplete: too deep];f"),
            ("clone@libc.so.6;compile@libjvm.so", "clone;compile"),
            ("call@libjvm.so;A.b=A.java;new byte[]", "A.b;new byte[]"),
            ("main;a.b;work", "main;a.b;work"),
        ] {
            assert_eq!(folded(stack, false), expected);
        }
    }

    #[test]
    fn a_wait_ends_where_it_was_asked_for() {
        assert_eq!(
            folded("main@a;read@libc.so.6;entry@vmlinux;xfs_read@xfs;schedule@vmlinux;bpf_prog", true),
            "main;read"
        );
        assert_eq!(folded("eval@python3;f=a.py;sleep@libc.so.6;schedule@vmlinux", true), "f");
        assert_eq!(folded("kthread@vmlinux;schedule@vmlinux", true), "kthread;schedule");
    }
}
