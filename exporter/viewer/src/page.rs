//! The one page, with its style and script inside it.

use std::sync::LazyLock;

use base64::Engine;
use profcol_analysis::{Selection, default_type, types};
use profcol_model::Profiles;
use sha2::{Digest, Sha256};

use crate::question::Question;
use crate::report::{self, Comparison};

/// Each type has a report of its own in the file.
const MAX_STANDALONE_TYPES: usize = 16;
const MODULES: [&str; 6] = [
    include_str!("../page/show.js"),
    include_str!("../page/state.js"),
    include_str!("../page/flame.js"),
    include_str!("../page/timeline.js"),
    include_str!("../page/tables.js"),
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

/// A page that needs no server, with a report for each type. The first is the one that it opens with.
pub fn standalone_page(title: &str, comparison: Comparison<'_>, first_type: Option<&str>) -> String {
    let Comparison { subject, base, normalizes } = comparison;
    let first = first_type.map_or_else(|| default_type(subject), str::to_owned);
    let base_types = base.map(types);
    let is_other =
        |each: &String| *each != first && base_types.as_ref().is_none_or(|known| known.contains(each));
    let others = types(subject).into_iter().filter(is_other);
    let reports = std::iter::once(first.clone()).chain(others).take(MAX_STANDALONE_TYPES).map(|value_type| {
        let all = Selection::all(&value_type);
        let question = Question { base: base.map(|_| all.clone()), normalizes, ..Question::about(all) };
        report::to_json(subject, base.unwrap_or_default(), &question, true)
    });
    render(title, false, &format!("[{}]", reports.collect::<Vec<_>>().join(",")))
}

pub fn of_selection(title: &str, batches: &[Profiles], question: &Question) -> String {
    render(title, false, &format!("[{}]", report::to_json(batches, batches, question, true)))
}
