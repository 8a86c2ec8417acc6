//! The interactive shell. That of datafusion-cli silently cuts short both the rows after `\pset format csv`, and a
//! file that `\i` cannot decode.

use std::io::{Write, stdout};
use std::ops::ControlFlow;
use std::path::Path;

use datafusion::common::{Result, exec_err, plan_datafusion_err};
use datafusion::prelude::SessionContext;
use datafusion_cli::command::{Command, OutputFormat};
use datafusion_cli::exec::exec_from_commands;
use datafusion_cli::helper::CliHelper;
use datafusion_cli::print_options::{MaxRows, PrintOptions};
use rustyline::Editor;
use rustyline::error::ReadlineError;

use crate::format::row_limit;
use crate::script;

const HISTORY: &str = ".history";

pub struct Prompt {
    pub context: SessionContext,
    pub printing: PrintOptions,
    /// The limit whenever the format is a table.
    pub table_rows: MaxRows,
}

impl Prompt {
    /// Answers lines until `\q` or the end of input. Ctrl-C abandons the current one.
    pub async fn run(mut self) -> rustyline::Result<()> {
        let mut editor = Editor::new()?;
        // A first start has no history.
        editor.load_history(HISTORY).ok();
        loop {
            let dialect = self.context.copied_config().options().sql_parser.dialect;
            editor.set_helper(Some(CliHelper::new(&dialect, self.printing.color)));
            let line = match editor.readline("> ") {
                Err(ReadlineError::Interrupted) => continue,
                Err(ReadlineError::Eof) => break,
                line => line?,
            };
            editor.add_history_entry(line.trim_end())?;
            let outcome = tokio::select! {
                // Until its first poll, the signal would end the process.
                biased;
                Ok(()) = tokio::signal::ctrl_c() => exec_err!("interrupted"),
                outcome = self.answer(line) => outcome,
            };
            match outcome {
                Ok(ControlFlow::Break(())) => break,
                Ok(ControlFlow::Continue(())) => {}
                Err(error) => eprintln!("{error}"),
            }
        }
        editor.save_history(HISTORY)
    }

    async fn answer(&mut self, line: String) -> Result<ControlFlow<()>> {
        let Self { context, printing, table_rows } = self;
        let Some(words) = line.strip_prefix('\\') else {
            return exec_from_commands(context, vec![line], printing).await.map(ControlFlow::Continue);
        };
        let words = match words.trim().split_once(char::is_whitespace) {
            Some((name, argument)) => format!("{name} {}", argument.trim_start()),
            None => words.trim().into(),
        };
        let unknown = |()| plan_datafusion_err!("\\{words} is no command; \\? lists them");
        match words.parse().map_err(unknown)? {
            Command::Quit => return Ok(ControlFlow::Break(())),
            Command::OutputFormat(None) => writeln!(stdout(), "Output format is {:?}.", printing.format)?,
            Command::OutputFormat(Some(setting)) => {
                setting.parse::<OutputFormat>().map_err(unknown)?.execute(printing)?;
                printing.maxrows = row_limit(printing.format, *table_rows);
            }
            Command::Include(Some(file)) => {
                exec_from_commands(context, vec![script::read(Path::new(&file))?], printing).await?
            }
            command => command.execute(context, printing).await?,
        }
        Ok(ControlFlow::Continue(()))
    }
}
