//! The table on a terminal, and the keys that move through it.

use std::cmp::Reverse;
use std::io;

use profcol_analysis::Frames;
use ratatui::crossterm::event::{self, Event, KeyCode, KeyModifiers};
use ratatui::layout::{Constraint, Layout, Rect};
use ratatui::style::{Style, Stylize};
use ratatui::text::Line;
use ratatui::widgets::{List, ListState, Paragraph};
use ratatui::{DefaultTerminal, Frame};
use tokio::sync::mpsc;

use super::table::{Data, Table};
use crate::terminal::as_text;

const DETAILS_HEIGHT: u16 = 7;
const MAX_NOTES: usize = 3;
const MAX_SPAN_LINES: usize = 5;
const HELP: &str = "↑↓ select  Enter open  ← back  s self or total  a all frames  Space pause  q quit";

/// Reading blocks, so it has a thread of its own.
pub fn events() -> mpsc::Receiver<Event> {
    let (sender, receiver) = mpsc::channel(16);
    std::thread::spawn(move || while event::read().is_ok_and(|event| sender.blocking_send(event).is_ok()) {});
    receiver
}

/// Gives the terminal back when it is dropped.
pub struct Screen {
    terminal: DefaultTerminal,
    view: View,
}

struct View {
    data: Data,
    table: Table,
    /// With the width that they were made for.
    spans: Option<(usize, Vec<String>)>,
    /// The service and then the process that have been opened.
    path: Vec<String>,
    frames: Frames,
    /// Of the first row that is shown.
    offset: usize,
    /// The group and the function, which stay while rows change places. Without one it is the first row.
    selected: Option<(String, [String; 2])>,
    sorts_by_total: bool,
    is_paused: bool,
}

impl View {
    fn rebuild(&mut self) {
        self.table = Table::new(&self.data, &self.path, self.frames);
        self.spans = None;
        if self.sorts_by_total {
            self.table.rows.sort_by_key(|row| Reverse(row.total));
        }
    }

    fn position(&self) -> usize {
        let Table { rows, groups, .. } = &self.table;
        let find = |(group, identity): &(_, _)| {
            rows.iter().position(|row| row.identity == *identity && groups[row.group].value == *group)
        };
        self.selected.as_ref().and_then(find).unwrap_or(0)
    }

    fn select(&mut self, step: isize) {
        let Table { rows, groups, .. } = &self.table;
        let row = rows.get(self.position().saturating_add_signed(step)).or(rows.last());
        self.selected = row.map(|row| (groups[row.group].value.clone(), row.identity.clone()));
    }

    /// For the keys that change what the rows are.
    fn rearrange(&mut self, key: KeyCode) {
        match key {
            KeyCode::Char('s') => self.sorts_by_total ^= true,
            KeyCode::Char('a') => {
                self.frames = if self.frames == Frames::All { Frames::Language } else { Frames::All }
            }
            KeyCode::Enter if self.path.len() == 2 => self.path.clear(),
            KeyCode::Enter | KeyCode::Right if self.path.len() < 2 => {
                self.select(0);
                self.path.extend(self.selected.take().map(|(group, _)| group));
            }
            KeyCode::Left | KeyCode::Backspace | KeyCode::Esc => _ = self.path.pop(),
            _ => return,
        }
        self.selected = None;
        self.rebuild();
    }

    fn status(&self) -> String {
        let summary =
            if self.table.rows.is_empty() { "No samples yet".to_owned() } else { self.table.summary() };
        let opened = ["service", "process"]
            .iter()
            .zip(&self.path)
            .map(|(kind, name)| format!("{kind} {}", as_text(name)));
        let modes = [
            (self.is_paused, "paused"),
            (self.sorts_by_total, "by total"),
            (self.frames == Frames::All, "all frames"),
        ];
        let modes = modes.into_iter().filter(|(is_on, _)| *is_on).map(|(_, name)| name.to_owned());
        opened.chain(modes).chain([summary]).collect::<Vec<_>>().join("; ")
    }

    fn draw(&mut self, frame: &mut Frame<'_>) {
        let (table, position, width) = (&self.table, self.position(), frame.area().width.into());
        self.spans.take_if(|(made_for, _)| *made_for != width);
        let span_lines = self.spans.get_or_insert_with(|| (width, table.spans(width))).1.clone();
        let notes = table.notes.iter().take(MAX_NOTES).cloned().map(Line::from);
        let head: Vec<_> = std::iter::once(self.status().into())
            .chain(notes)
            .chain([Line::from(table.header(width)).bold()])
            .collect();
        let [top, middle, spans, details, help] = frame.area().layout(&Layout::vertical([
            Constraint::Length(head.len() as u16),
            Constraint::Min(3),
            Constraint::Length(span_lines.len().min(MAX_SPAN_LINES) as u16),
            Constraint::Length(DETAILS_HEIGHT),
            Constraint::Length(1),
        ]));
        frame.render_widget(Paragraph::new(head), top);

        let height = usize::from(middle.height).max(1);
        self.offset = self.offset.clamp((position + 1).saturating_sub(height), position);
        let lines = table.rows.iter().skip(self.offset).take(height).map(|row| table.line(row, width));
        let mut state = ListState::default().with_selected(Some(position - self.offset));
        frame.render_stateful_widget(
            List::new(lines).highlight_style(Style::new().reversed()),
            middle,
            &mut state,
        );
        titled(frame, spans, span_lines);
        if let Some(row) = table.rows.get(position) {
            let areas: [Rect; 3] =
                details.layout(&Layout::horizontal([3, 3, 2].map(Constraint::Fill)).spacing(1));
            let titles = [
                format!("Callers of {}", as_text(&row.identity[0])),
                "Callees".to_owned(),
                "Lines".to_owned(),
            ];
            for ((area, title), lines) in areas.into_iter().zip(titles).zip(table.details(row)) {
                titled(frame, area, std::iter::once(title).chain(lines).collect());
            }
        }
        frame.render_widget(HELP.dim(), help);
    }
}

fn titled(frame: &mut Frame<'_>, area: Rect, lines: Vec<String>) {
    let styled = lines
        .into_iter()
        .enumerate()
        .map(|(at, text)| if at == 0 { Line::from(text).bold() } else { text.into() });
    frame.render_widget(Paragraph::new(styled.collect::<Vec<_>>()), area);
}

impl Screen {
    pub fn open(data: Data, frames: Frames) -> io::Result<Self> {
        let table = Table::new(&data, &[], frames);
        let view = View {
            data,
            table,
            spans: None,
            path: Vec::new(),
            frames,
            offset: 0,
            selected: None,
            sorts_by_total: false,
            is_paused: false,
        };
        Ok(Self { terminal: ratatui::try_init()?, view })
    }

    pub fn show(&mut self, data: Data) {
        if !self.view.is_paused {
            self.view.data = data;
            self.view.rebuild();
        }
    }

    /// Tells whether to go on.
    pub fn handle(&mut self, event: &Event) -> bool {
        let (Event::Key(key), view) = (event, &mut self.view) else { return true };
        match key.code {
            KeyCode::Char('q') => return false,
            KeyCode::Esc if view.path.is_empty() => return false,
            KeyCode::Char('c') if key.modifiers.contains(KeyModifiers::CONTROL) => return false,
            KeyCode::Up | KeyCode::Char('k') => view.select(-1),
            KeyCode::Down | KeyCode::Char('j') => view.select(1),
            KeyCode::PageUp => view.select(-10),
            KeyCode::PageDown => view.select(10),
            KeyCode::Home => view.selected = None,
            KeyCode::Char(' ') => view.is_paused ^= true,
            other => view.rearrange(other),
        }
        true
    }

    pub fn draw(&mut self) -> io::Result<()> {
        self.terminal.draw(|frame| self.view.draw(frame)).map(drop)
    }
}

impl Drop for Screen {
    fn drop(&mut self) {
        let _ = ratatui::try_restore();
    }
}
