//! How V8 lists its code in a perf map or a jitdump.

use crate::jit::Compiler;

pub(super) const COMPILER: Compiler = Compiler {
    title: "V8",
    kind: "v8js",
    without_names: "start node with --perf-basic-prof, or --perf-prof for lines, and with --interpreted-frames-native-stack",
    line_shift: 0x40,
    dump_stream_symbols: &[
        "_ZN2v88internal18LinuxPerfJitLogger19perf_output_handle_E",
        "_ZN2v88internal13PerfJitLogger19perf_output_handle_E",
    ],
    parse: parse_v8,
    ..Compiler::OTHER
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
