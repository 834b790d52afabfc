//! The terminal while `baton top` has it. It is given back on a key, a signal, an error and a panic.

use std::io::{self, IsTerminal};

use anyhow::Context;
use futures_util::future::select_all;
use ratatui::DefaultTerminal;
use ratatui::crossterm::event::{self, Event, KeyCode, KeyModifiers};
use ratatui::text::{Line, Text};
use tokio::signal::unix::{Signal, SignalKind, signal};
use tokio::sync::mpsc;

const PAGE_ROWS: isize = 10;

pub enum Input {
    Scroll(isize),
    Resize,
    Quit,
}

pub struct Screen {
    terminal: DefaultTerminal,
    inputs: mpsc::Receiver<Input>,
    signals: Vec<Signal>,
}

/// The width of the terminal, if stdout is one.
pub fn width() -> Option<usize> {
    let size = io::stdout().is_terminal().then(ratatui::crossterm::terminal::size)?;
    size.ok().map(|(columns, _)| columns.into()).filter(|&columns| columns > 0)
}

impl Screen {
    pub fn open() -> anyhow::Result<Self> {
        // Signals are caught first, so that none can end the process with the terminal in raw mode.
        let kinds = [SignalKind::interrupt(), SignalKind::terminate(), SignalKind::hangup(), SignalKind::quit()];
        let signals = kinds.into_iter().map(signal).collect::<io::Result<_>>()?;
        let terminal = ratatui::try_init().inspect_err(|_| _ = ratatui::try_restore());
        let terminal = terminal.context("cannot take over the terminal; try --once")?;
        let (sender, inputs) = mpsc::channel(16);
        std::thread::spawn(move || {
            let events = std::iter::from_fn(|| event::read().ok());
            events.filter_map(meaning).try_for_each(|input| sender.blocking_send(input).ok())
        });
        Ok(Self { terminal, inputs, signals })
    }

    /// `lines` is given the width and the height.
    pub fn draw(&mut self, lines: impl FnOnce(usize, usize) -> Vec<Line<'static>>) -> anyhow::Result<()> {
        let drawn = self.terminal.draw(|frame| {
            let area = frame.area();
            frame.render_widget(Text::from(lines(area.width.into(), area.height.into())), area);
        });
        drawn.map(drop).context("cannot write to the terminal")
    }

    pub async fn input(&mut self) -> Input {
        tokio::select! {
            input = self.inputs.recv() => input.unwrap_or(Input::Quit),
            _ = select_all(self.signals.iter_mut().map(|signal| Box::pin(signal.recv()))) => Input::Quit,
        }
    }
}

impl Drop for Screen {
    fn drop(&mut self) {
        let _ = ratatui::try_restore();
    }
}

fn meaning(event: Event) -> Option<Input> {
    let Event::Key(key) = event else { return event.is_resize().then_some(Input::Resize) };
    Some(match key.code {
        KeyCode::Char('q') | KeyCode::Esc => Input::Quit,
        KeyCode::Char('c' | 'd') if key.modifiers.contains(KeyModifiers::CONTROL) => Input::Quit,
        KeyCode::Up | KeyCode::Char('k') => Input::Scroll(-1),
        KeyCode::Down | KeyCode::Char('j') => Input::Scroll(1),
        KeyCode::PageUp => Input::Scroll(-PAGE_ROWS),
        KeyCode::PageDown | KeyCode::Char(' ') => Input::Scroll(PAGE_ROWS),
        KeyCode::Home => Input::Scroll(isize::MIN),
        KeyCode::End => Input::Scroll(isize::MAX),
        _ => return None,
    })
}
