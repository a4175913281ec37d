//! The commands that work on files of profiles.

mod diff;
mod input;
mod output;
mod sources;

pub use diff::diff;
pub use input::read;
pub use output::Output;
use profcol_analysis::{EVERY_TYPE, Frames, Selection, default_type, find_type, keep_language_frames, types};
use profcol_model::{Merger, Profiles};
use profcol_pipeline::{Component, Stop};

use self::input::title;
use crate::Failure;
use crate::cli::{Convert, View};
use crate::signals::StopSignals;
use crate::terminal::{amount, as_text, print, say, url_of};

pub fn convert(options: &Convert) -> Result<(), Failure> {
    let (output, mut title) = (Output::prepare(&options.output)?, title(&options.inputs));
    let (mut batches, filters) = (read(&options.inputs, false)?, &options.filters);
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
    let batches = read(&options.files, options.files.len() > 1 || options.files[0].is_dir())?;
    let sources = sources::find(&options.source, &batches)?;
    let (server, mut signals) = (
        profcol_viewer::server_over(batches, &title(&options.files), sources, &options.endpoint),
        StopSignals::catch()?,
    );
    server.start().await?;
    print(&format!("Open {} in a browser. Ctrl-C stops.\n", url_of(&options.endpoint)))?;
    signals.next().await;
    server.stop(Stop::Final).await;
    Ok(())
}
