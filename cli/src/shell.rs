//! The shell, and the ways to give it statements.

use std::io::{IsTerminal, Write, stdout};
use std::path::PathBuf;
use std::sync::Arc;

use datafusion::common::{DataFusionError, Result};
use datafusion_cli::exec::exec_from_commands;
use datafusion_cli::print_format::PrintFormat;
use datafusion_cli::print_options::{MaxRows, PrintOptions};

use crate::format::{is_table, row_limit};
use crate::prompt::Prompt;
use crate::{script, session};

#[derive(clap::Args)]
#[group(skip)]
pub struct Options {
    /// Run these statements, after any files, and exit.
    #[arg(short, long, num_args = 1..)]
    command: Vec<String>,
    /// Run the statements in these files, and exit.
    #[arg(short, long, num_args = 1..)]
    file: Vec<PathBuf>,
    /// Run these files before the shell starts, instead of ~/.datafusionrc.
    #[arg(short, long, num_args = 1.., conflicts_with = "file")]
    rc: Option<Vec<PathBuf>>,
    /// How results are printed.
    #[arg(long, value_enum, global = true, default_value_t = PrintFormat::Automatic)]
    format: PrintFormat,
    /// Print results only.
    #[arg(short, long, global = true)]
    quiet: bool,
    /// The most rows to show in a table: a number, or inf. Other formats print all.
    #[arg(long, default_value = "40")]
    maxrows: MaxRows,
    /// Highlight syntax in the shell.
    #[arg(long)]
    color: bool,
}

impl Options {
    fn printing(&self) -> PrintOptions {
        PrintOptions {
            format: self.format,
            quiet: self.quiet,
            maxrows: row_limit(self.format, self.maxrows),
            color: self.color,
            instrumented_registry: Arc::default(),
        }
    }

    /// Outside the interactive shell, the first statement that fails ends the run.
    pub async fn run(self, session: &session::Options) -> Result<()> {
        let printing = self.printing();
        let context = session.enabled(Arc::clone(&printing.instrumented_registry))?;
        let read_all = |files: &[PathBuf]| files.iter().map(|file| script::read(file)).collect::<Result<Vec<_>>>();
        if !self.file.is_empty() || !self.command.is_empty() {
            let startup = read_all(&self.rc.unwrap_or_default())?;
            return exec_from_commands(&context, [startup, read_all(&self.file)?, self.command].concat(), &printing)
                .await;
        }
        let default_rc = || {
            std::env::home_dir()
                .map(|home| home.join(".datafusionrc"))
                .filter(|file| file.exists())
                .into_iter()
                .collect()
        };
        exec_from_commands(&context, read_all(&self.rc.unwrap_or_else(default_rc))?, &printing).await?;
        if !std::io::stdin().is_terminal() {
            return exec_from_commands(
                &context,
                vec![script::read_from(std::io::stdin(), "standard input")?],
                &printing,
            )
            .await;
        } else if !self.quiet {
            writeln!(stdout(), "bwd {}, on DataFusion {}", env!("CARGO_PKG_VERSION"), datafusion::DATAFUSION_VERSION)?;
        }
        let prompt = Prompt { context, printing, table_rows: self.maxrows };
        prompt.run().await.map_err(|error| DataFusionError::External(error.into()))
    }

    pub async fn list_devices(self, session: &session::Options) -> Result<()> {
        let query = "SELECT * EXCLUDE (state, used_bytes, faults, last_fault) FROM bwd_devices()";
        let printing = PrintOptions { quiet: true, maxrows: MaxRows::Unlimited, ..self.printing() };
        exec_from_commands(&session.enabled(Arc::default())?, vec![query.into()], &printing).await?;
        if let Some(advice) = datafusion_bwd::missing_gpu_advice().await {
            let advice = format!("Queries run on the CPU, as {advice}.");
            if is_table(self.format) { writeln!(stdout(), "{advice}")? } else { eprintln!("{advice}") }
        }
        Ok(())
    }
}
