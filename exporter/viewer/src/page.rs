//! The one page, with its style and script inside it.

use std::sync::LazyLock;

use base64::Engine;
use profcol_analysis::{Frames, types};
use profcol_model::Profiles;
use sha2::{Digest, Sha256};

use crate::question::Question;
use crate::report;

/// Each type has a report of its own in the file.
const MAX_STANDALONE_TYPES: usize = 16;
const MODULES: [&str; 8] = [
    include_str!("../page/show.js"),
    include_str!("../page/state.js"),
    include_str!("../page/flame.js"),
    include_str!("../page/timeline.js"),
    include_str!("../page/tables.js"),
    include_str!("../page/function.js"),
    include_str!("../page/filters.js"),
    include_str!("../page/main.js"),
];

/// The modules as one script, which needs no bundler because no name is declared twice.
static SCRIPT: LazyLock<String> = LazyLock::new(|| {
    let lines = MODULES.iter().flat_map(|module| module.split_inclusive('\n'));
    lines
        .filter(|line| !line.starts_with("import "))
        .map(|line| line.strip_prefix("export ").unwrap_or(line))
        .collect()
});

/// `reports` is a JSON array, or `null` where the page asks its server.
pub fn render(title: &str, is_live: bool, reports: &str) -> String {
    let hash = base64::engine::general_purpose::STANDARD.encode(Sha256::digest(SCRIPT.as_bytes()));
    // In JSON a `<` can only be inside a string, where its escape means the same and ends no element.
    let data =
        format!(r#"{{"title":{},"isLive":{is_live},"reports":{reports}}}"#, serde_json::Value::from(title))
            .replace('<', "\\u003c");
    include_str!("../page/index.html")
        .replacen("SCRIPT_HASH", &hash, 1)
        .replacen("/* STYLE */", include_str!("../page/style.css"), 1)
        .replacen("/* SCRIPT */", &SCRIPT, 1)
        .replacen("/* DATA */", &data, 1)
}

/// The one that is asked for, and the one with the other frames if that differs.
fn reports(batches: [&[Profiles]; 2], question: &Question) -> Vec<String> {
    let with = |frames| report::to_json(batches, &Question { frames, ..question.clone() }, true);
    match (with(Frames::Language), question.frames) {
        ((folded, false), _) => vec![folded],
        ((folded, true), Frames::Language) => vec![folded, with(Frames::All).0],
        ((folded, true), Frames::All) => vec![with(Frames::All).0, folded],
    }
}

/// A page that needs no server, of a subject's batches and a base's. It has the other types that they share too.
pub fn standalone_page(title: &str, batches: [&[Profiles]; 2], question: &Question) -> String {
    let (first, base_types) =
        (&question.subject.value_type, question.base.as_ref().map(|_| types(batches[1])));
    let is_other =
        |each: &String| each != first && base_types.as_ref().is_none_or(|known| known.contains(each));
    let others = types(batches[0]).into_iter().filter(is_other);
    let all =
        std::iter::once(first.clone()).chain(others).take(MAX_STANDALONE_TYPES).flat_map(|value_type| {
            let mut question = question.clone();
            question
                .base
                .iter_mut()
                .chain([&mut question.subject])
                .for_each(|it| it.value_type = value_type.clone());
            reports(batches, &question)
        });
    render(title, false, &format!("[{}]", all.collect::<Vec<_>>().join(",")))
}

pub fn of_selection(title: &str, batches: &[Profiles], question: &Question) -> String {
    render(title, false, &format!("[{}]", reports([batches; 2], question).join(",")))
}
