//! The commands that work on files of profiles.

mod diff;
mod input;
mod output;
mod sources;

pub use diff::diff;
pub use input::{Input, read};
pub use output::Output;
use profcol_analysis::{EVERY_TYPE, Frames, Selection, default_type, find_type, keep_language_frames, types};
use profcol_history::Location;
use profcol_model::{Merger, Profiles};
use profcol_pipeline::{Component, Stop};
use profcol_viewer::Past;

use self::input::title;
use crate::Failure;
use crate::cli::{Convert, View};
use crate::signals::StopSignals;
use crate::terminal::{amount, as_text, print, say, url_of};

/// Of a history, for one question.
const MAX_VIEWED_BYTES: usize = 2 << 30;

pub fn convert(options: &Convert) -> Result<(), Failure> {
    let (output, mut title) = (Output::prepare(&options.output)?, title(&options.inputs));
    let Input { mut batches, filters, is_partial } = read(&options.inputs, false, &options.filters)?;
    if is_partial && batches.is_empty() {
        return Err(filters.why_none(&batches, &title).into());
    }
    let wanted = options.r#type.as_ref().map(|wanted| find_type(wanted, &types(&batches))).transpose()?;
    let selection = filters.of_files(wanted.as_deref().unwrap_or(EVERY_TYPE), &batches, &title)?;
    let mut merged = match (&wanted, &batches[..]) {
        (Some(_), _) => selection.export(&batches),
        (None, _) if !filters.is_empty() => selection.extract(&batches),
        (None, [only]) => only.clone(),
        (None, _) => {
            let mut merger = Merger::default();
            batches.drain(..).for_each(|batch| merger.add(&batch));
            merger.finish()
        }
    };
    if !filters.is_empty() {
        if merged.sample_count() == 0 {
            return Err(filters.why_none(&batches, &title).into());
        }
        let kept = std::slice::from_ref(&merged);
        let all = Selection::all(&wanted.unwrap_or_else(|| default_type(kept)));
        let shown = |batches: &[Profiles]| amount(all.amount(batches).value as f64, &all.value_type);
        let (kept, whole, value_type) = (shown(kept), shown(&batches), &all.value_type);
        say(&as_text(&match all.is_of_level() {
            _ if is_partial => format!("The filters keep {kept} of {value_type}."),
            true => format!("The filters keep a mean of {kept} of {value_type}. Without them it is {whole}."),
            false => format!("The filters keep {kept} of {whole} of {value_type}."),
        }));
        selection.filters().iter().for_each(|filter| title += &format!("  ·  {filter}"));
    }
    if options.frames == Some(Frames::Language) {
        keep_language_frames(&mut merged);
    }
    Ok(output.showing(options.frames.unwrap_or_default()).write(&merged, &title)?)
}

pub async fn view(options: &View) -> Result<(), Failure> {
    let (title, endpoint) = (title(&options.files), &options.endpoint);
    let server = match &options.files[..] {
        [only] if Location::is_at(only) && options.filters.is_empty() => {
            let failure = |error| format!("cannot read {}: {error}", only.display());
            let (past, newest) = Past::with_newest(&Location::of(only), MAX_VIEWED_BYTES).map_err(failure)?;
            let sources = sources::find(&options.source, &newest)?;
            profcol_viewer::server_over(newest, Some(past), &title, sources, endpoint)
        }
        files => {
            let Input { mut batches, filters, .. } =
                read(files, files.len() > 1 || files[0].is_dir(), &options.filters)?;
            if !filters.is_empty() {
                let kept = filters.of_files(EVERY_TYPE, &batches, &title)?.extract(&batches);
                if kept.sample_count() == 0 {
                    return Err(filters.why_none(&batches, &title).into());
                }
                batches = vec![kept];
            }
            let sources = sources::find(&options.source, &batches)?;
            profcol_viewer::server_over(batches, None, &title, sources, endpoint)
        }
    };
    let mut signals = StopSignals::catch()?;
    server.start().await?;
    print(&format!("Open {} in a browser. Ctrl-C stops.\n", url_of(&options.endpoint)))?;
    signals.next().await;
    server.stop(Stop::Final).await;
    Ok(())
}
