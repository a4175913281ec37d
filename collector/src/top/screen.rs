//! The table on a terminal, and the keys that move through it.

use std::cmp::Reverse;
use std::io::{self, Write};

use crossterm::event::{Event, KeyCode, KeyModifiers};
use crossterm::style::{Attribute, Print, SetAttribute};
use crossterm::{cursor, execute, queue, terminal};
use tokio::sync::mpsc;

use super::table::{HEADER, Row, Table};
use crate::terminal::padded;

const CALLERS_SHOWN: usize = 6;
/// The summary, two headers and the help.
const OTHER_LINES: usize = 4;
const HELP: &str = "↑↓ select   Enter one process or all   s self or total   Space pause   q quit";

/// Reading blocks, so it has a thread of its own.
pub fn events() -> mpsc::Receiver<Event> {
    let (sender, receiver) = mpsc::channel(16);
    std::thread::spawn(move || {
        while crossterm::event::read().is_ok_and(|event| sender.blocking_send(event).is_ok()) {}
    });
    receiver
}

/// Gives the terminal back when it is dropped.
#[derive(Default)]
pub struct Screen {
    table: Table,
    /// The selection stays with its function while rows change places. Without one it is the first row.
    selected: Option<(i64, String)>,
    only_pid: Option<i64>,
    sorts_by_total: bool,
    is_paused: bool,
}

impl Screen {
    pub fn open() -> io::Result<Self> {
        let screen = Self::default();
        terminal::enable_raw_mode()?;
        execute!(io::stdout(), terminal::EnterAlternateScreen, terminal::DisableLineWrap, cursor::Hide)?;
        screen.draw()?;
        Ok(screen)
    }

    pub fn show(&mut self, table: Table) {
        if !self.is_paused {
            self.table = table;
        }
    }

    /// With the position of the selected one.
    fn rows(&self) -> (Vec<&Row>, usize) {
        let mut rows: Vec<_> =
            self.table.rows.iter().filter(|row| self.only_pid.is_none_or(|pid| pid == row.pid)).collect();
        if self.sorts_by_total {
            rows.sort_by_key(|row| Reverse(row.total));
        }
        let position = rows.iter().position(|row| {
            self.selected.as_ref().is_some_and(|(pid, name)| (*pid, name) == (row.pid, &row.name))
        });
        (rows, position.unwrap_or(0))
    }

    fn select(&mut self, step: isize) {
        let (rows, position) = self.rows();
        let row = rows.get(position.saturating_add_signed(step)).or(rows.last());
        self.selected = row.map(|row| (row.pid, row.name.clone()));
    }

    /// Tells whether to go on.
    pub fn handle(&mut self, event: &Event) -> bool {
        let Event::Key(key) = event else { return true };
        match key.code {
            KeyCode::Char('q') | KeyCode::Esc => return false,
            KeyCode::Char('c') if key.modifiers.contains(KeyModifiers::CONTROL) => return false,
            KeyCode::Up | KeyCode::Char('k') => self.select(-1),
            KeyCode::Down | KeyCode::Char('j') => self.select(1),
            KeyCode::PageUp => self.select(-10),
            KeyCode::PageDown => self.select(10),
            KeyCode::Home => self.selected = None,
            KeyCode::Char('s') => (self.sorts_by_total, self.selected) = (!self.sorts_by_total, None),
            KeyCode::Char(' ') => self.is_paused ^= true,
            KeyCode::Enter => {
                self.select(0);
                self.only_pid =
                    self.selected.as_ref().map(|(pid, _)| *pid).filter(|_| self.only_pid.is_none());
            }
            _ => {}
        }
        true
    }

    fn lines(&self, width: usize, height: usize) -> Vec<(Attribute, String)> {
        let ((rows, position), room) =
            (self.rows(), height.saturating_sub(OTHER_LINES + CALLERS_SHOWN).max(1));
        let mut status = if self.table.rows.is_empty() {
            "Waiting for a process to use the CPU".to_owned()
        } else {
            self.table.summary()
        };
        status.extend(self.only_pid.map(|pid| format!("; process {pid} alone")));
        status.extend(
            self.sorts_by_total
                .then_some("; by total")
                .into_iter()
                .chain(self.is_paused.then_some("; paused")),
        );
        let mut lines = vec![(Attribute::Reset, status)];
        lines.extend(self.table.problems.iter().take(room / 4).map(|it| (Attribute::Reset, it.clone())));
        lines.push((Attribute::Bold, HEADER.to_owned()));
        let (end, room) = (2 + room, 2 + room - lines.len());
        for (at, row) in rows.iter().enumerate().skip((position + 1).saturating_sub(room)).take(room) {
            lines.push((
                if at == position { Attribute::Reverse } else { Attribute::Reset },
                self.table.line(row, width),
            ));
        }
        lines.resize(end, (Attribute::Reset, String::new()));
        if let Some(row) = rows.get(position) {
            lines.push((Attribute::Bold, format!("Callers of {}", row.name)));
            lines.extend(self.table.callers(row).into_iter().map(|line| (Attribute::Reset, line)));
        }
        lines.resize(height.saturating_sub(1), (Attribute::Reset, String::new()));
        lines.push((Attribute::Dim, HELP.to_owned()));
        lines
    }

    pub fn draw(&self) -> io::Result<()> {
        let (width, height) =
            terminal::size().ok().filter(|(width, height)| *width > 0 && *height > 0).unwrap_or((80, 24));
        let mut out = Vec::new();
        for (at, (style, line)) in (0..).zip(self.lines(width.into(), height.into())) {
            queue!(
                out,
                cursor::MoveTo(0, at),
                SetAttribute(style),
                Print(padded(&line, width.into())),
                SetAttribute(Attribute::Reset)
            )?;
        }
        io::stdout().write_all(&out).and_then(|()| io::stdout().flush())
    }
}

impl Drop for Screen {
    fn drop(&mut self) {
        let _ =
            execute!(io::stdout(), cursor::Show, terminal::EnableLineWrap, terminal::LeaveAlternateScreen);
        let _ = terminal::disable_raw_mode();
    }
}
