//! Generated code, named from the perf map or the jitdump that its runtime writes.

mod listing;
pub mod records;
mod text;

use std::rc::Rc;

use profcol_executable::Executable;

use self::listing::{Format, Listing};
use crate::{Frame, Frames, Function, Loaded, Reader, Runtime, Walked};

/// What differs between the runtimes that describe their code in these files.
#[derive(Clone, Copy)]
pub(crate) struct Compiler {
    title: &'static str,
    kind: &'static str,
    exported_symbol: &'static str,
    /// The words of which one, among its arguments or in `variables`, makes it keep frame pointers.
    frame_pointer_flags: &'static [&'static str],
    variables: &'static [&'static str],
    without_frame_pointers: &'static str,
    without_names: &'static str,
    /// What it adds to the addresses of lines, for `perf inject`.
    line_shift: u64,
    /// The names of the variable that holds its jitdump's stream, and its address once the file is known.
    dump_stream_symbols: &'static [&'static str],
    dump_stream: Option<u64>,
    /// From a symbol to the name, the file and the first line.
    parse: fn(&str) -> (&str, &str, u32),
}

const OTHER: Compiler = Compiler {
    title: "Generated code",
    kind: "native",
    exported_symbol: "",
    frame_pointer_flags: &[],
    variables: &[],
    without_frame_pointers: "",
    without_names: "its runtime has to write /tmp/perf-PID.map or a jitdump",
    line_shift: 0,
    dump_stream_symbols: &[],
    dump_stream: None,
    parse: |symbol| (symbol, "", 0),
};

pub(crate) const V8: Compiler = Compiler {
    title: "V8",
    kind: "v8js",
    exported_symbol: "_ZN2v87Isolate10GetCurrentEv",
    without_names: "start node with --perf-basic-prof, or --perf-prof for lines, and with --interpreted-frames-native-stack",
    line_shift: 0x40,
    dump_stream_symbols: &[
        "_ZN2v88internal18LinuxPerfJitLogger19perf_output_handle_E",
        "_ZN2v88internal13PerfJitLogger19perf_output_handle_E",
    ],
    parse: parse_v8,
    ..OTHER
};

pub(crate) const HOTSPOT: Compiler = Compiler {
    title: "HotSpot",
    kind: "jvm",
    exported_symbol: "gHotSpotVMStructs",
    frame_pointer_flags: &["-XX:+PreserveFramePointer"],
    variables: &["JAVA_TOOL_OPTIONS", "JDK_JAVA_OPTIONS", "_JAVA_OPTIONS"],
    without_frame_pointers: "give -XX:+PreserveFramePointer on its command line or in JAVA_TOOL_OPTIONS",
    without_names: "run `jcmd PID Compiler.perfmap` once it is warm",
    ..OTHER
};

pub(crate) const BEAM: Compiler = Compiler {
    title: "Erlang",
    kind: "beam",
    exported_symbol: "enif_alloc_resource",
    frame_pointer_flags: &["-JPperf"],
    without_frame_pointers: "start erl with +JPperf true",
    without_names: "start erl with +JPperf true",
    parse: |symbol| (symbol.trim_start_matches('$').trim_end_matches("-CodeInfoPrologue"), "", 0),
    ..OTHER
};

pub(crate) const DOTNET: Compiler = Compiler {
    title: ".NET",
    kind: "dotnet",
    exported_symbol: "coreclr_initialize",
    without_names: "set DOTNET_PerfMapEnabled=3",
    ..OTHER
};

/// As in `JS:*name /file.js:12:3`. The mark before the name is the tier, which would split a function in four.
fn parse_v8(symbol: &str) -> (&str, &str, u32) {
    let tags = ["JS:", "LazyCompile:", "Function:", "InterpretedFunction:", "Script:", "Eval:"];
    let Some(rest) = tags.iter().find_map(|tag| symbol.strip_prefix(tag)) else { return (symbol, "", 0) };
    let rest = rest.trim_start_matches(['~', '^', '+', '*', '\'']);
    let before_file = [" /", " file:", " node:"].iter().filter_map(|start| rest.find(start)).min();
    let (name, place) = rest.split_at(before_file.or_else(|| rest.rfind(' ')).unwrap_or(rest.len()));
    let (mut file, mut line) = (place.trim_start(), 0);
    for _ in 0..2 {
        (file, line) = file
            .rsplit_once(':')
            .and_then(|(file, line)| Some((file, line.parse().ok()?)))
            .unwrap_or((file, line));
    }
    (if name.is_empty() { "(anonymous)" } else { name }, file, line)
}

impl Compiler {
    pub fn recognize(self, executable: &Executable) -> Option<Rc<dyn Runtime>> {
        executable.elf.exported(self.exported_symbol)?;
        let stream = self.dump_stream_symbols.iter().find_map(|name| executable.elf.exported(name));
        Some(Rc::new(Self { dump_stream: stream.map(|symbol| symbol.value), ..self }))
    }

    fn function(&self, symbol: &str, file_of_lines: &str) -> Rc<Function> {
        let (name, file, line) = (self.parse)(symbol);
        Function::new(self.kind, name, if file.is_empty() { file_of_lines } else { file }.into(), line)
    }
}

impl Runtime for Compiler {
    fn reader(self: Rc<Self>, loaded: &Loaded<'_>) -> Option<Box<dyn Reader>> {
        let has_flag = || {
            let task = loaded.tasks.last()?;
            let in_variables = task.environment(self.variables).into_iter().map(|(_, value)| value);
            let words: Vec<_> = task.arguments().into_iter().chain(in_variables).collect();
            words
                .iter()
                .flat_map(|words| words.split_whitespace())
                .any(|word| self.frame_pointer_flags.contains(&word))
                .then_some(())
        };
        let dump_stream = self.dump_stream.map(|address| address.wrapping_add(loaded.bias));
        Some(Box::new(Names::new(
            Self { dump_stream, ..*self },
            self.frame_pointer_flags.is_empty() || has_flag().is_some(),
        )))
    }

    fn generates_code(&self) -> bool {
        true
    }
}

/// For generated code that no known runtime claims.
pub fn reader_of_other_code() -> Box<dyn Reader> {
    Box::new(Names::new(OTHER, true))
}

struct Names {
    compiler: Compiler,
    keeps_frame_pointers: bool,
    map: Listing,
    dump: Listing,
}

impl Names {
    fn new(compiler: Compiler, keeps_frame_pointers: bool) -> Self {
        Self {
            compiler,
            keeps_frame_pointers,
            map: Listing::new(Format::PerfMap, None),
            dump: Listing::new(Format::Jitdump, compiler.dump_stream),
        }
    }

    /// A jitdump has lines too, but runtimes write it through a buffer, so it can lag behind the map.
    fn name(&mut self, address: u64) -> Option<(Rc<Function>, u32)> {
        let in_map = self.map.start_of(address);
        let is_in_dump =
            self.dump.start_of(address).is_some_and(|start| in_map.is_none_or(|other| other == start));
        if is_in_dump { &mut self.dump } else { &mut self.map }.name(address, &self.compiler)
    }
}

impl Reader for Names {
    fn read(&mut self, walked: &Walked<'_>, frames: &mut Frames) {
        let Some(is_generated) = walked.is_generated else { return };
        for (native, address) in
            walked.addresses.iter().enumerate().filter(|(_, address)| is_generated(**address))
        {
            self.map.catch_up(walked);
            self.dump.catch_up(walked);
            match self.name(*address) {
                Some((function, line)) => frames.added.push(Frame { native, replaces: true, function, line }),
                None => frames.unnamed += 1,
            }
            if !self.keeps_frame_pointers {
                return frames.unreliable_from = Some(native + 1);
            }
        }
    }

    fn describe(&mut self, walked: &Walked<'_>) -> String {
        let mut parts = Vec::new();
        for (listing, name) in [(&mut self.map, "perf map"), (&mut self.dump, "jitdump")] {
            listing.catch_up(walked);
            parts
                .extend((listing.len() > 0).then(|| format!("its {name} names {} functions", listing.len())));
        }
        if parts.is_empty() {
            parts.push(format!("its code has no names: {}", self.compiler.without_names));
        }
        if !self.keeps_frame_pointers {
            parts.push(format!("its stacks are cut: {}", self.compiler.without_frame_pointers));
        }
        format!("{}; {}", self.compiler.title, parts.join("; "))
    }

    fn tidy(&mut self) {
        self.map.tidy();
        self.dump.tidy();
    }

    fn heap_bytes(&self) -> usize {
        self.map.heap_bytes() + self.dump.heap_bytes()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn v8_symbols_lose_their_tier() {
        assert_eq!(parse_v8("JS:*get size /my app/a.js:12:3"), ("get size", "/my app/a.js", 12));
        assert_eq!(parse_v8("LazyCompile:~ node:fs:7"), ("(anonymous)", "node:fs", 7));
        assert_eq!(parse_v8("RegExp:a b"), ("RegExp:a b", "", 0));
    }
}
