//! The `bwd` binary: DataFusion's SQL shell with decomposed tables, a demo, a benchmark runner and a worker.

// `println!` panics once the reader of a pipe has gone.
#![deny(clippy::print_stdout)]

mod answer;
mod bench;
mod format;
mod prompt;
mod script;
mod session;
mod shell;
mod tpch;
mod worker;

use std::num::NonZeroUsize;
use std::path::PathBuf;
use std::process::ExitCode;

use clap::{Parser, Subcommand};
use datafusion::common::{Result, exec_datafusion_err};

#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

/// DataFusion recurses once for each term of a long predicate. Untouched stack costs no memory.
const STACK_BYTES: usize = 512 << 20;

/// SQL on bitwise-decomposed tables. With no command, it starts a shell.
#[derive(Parser)]
#[command(name = "bwd", version)]
struct Arguments {
    #[command(subcommand)]
    subcommand: Option<Action>,
    #[command(flatten)]
    shell: shell::Options,
    #[command(flatten)]
    session: session::Options,
}

#[derive(Subcommand)]
enum Action {
    /// Makes a synthetic table, and times a few queries beside stock DataFusion.
    Demo,
    /// Runs a SQL file as written and on stock DataFusion, times each query and compares the answers.
    Bench {
        /// A number or date that is followed by /* vary */ grows by one with each repeat.
        file: PathBuf,
        /// Print one JSON object for each query.
        #[arg(long)]
        json: bool,
        /// Timed runs of each query, after the first.
        #[arg(long, default_value = "7")]
        repeats: NonZeroUsize,
        /// The same for stock, where that is too slow to repeat as often. With 0, its first run is its time.
        #[arg(long, value_name = "REPEATS")]
        stock_repeats: Option<usize>,
        /// Write each table that the queries read to this folder, as Parquet, for another engine.
        #[arg(long, value_name = "FOLDER")]
        export: Option<PathBuf>,
    },
    /// Lists the OpenCL devices and, if there is no GPU, the likely cause.
    Devices,
    /// Holds a share of the tables that shells started with --workers decompose.
    Worker(worker::Options),
}

async fn run(Arguments { subcommand, shell, session }: Arguments) -> Result<()> {
    session.enter_data_path()?;
    match subcommand {
        None => shell.run(&session).await,
        Some(Action::Demo) => bench::demo(&session).await,
        Some(Action::Bench { file, json, repeats, stock_repeats, export }) => {
            let (repeats, stock_repeats) = (repeats.get(), stock_repeats.unwrap_or(repeats.get()));
            bench::Bench { json, repeats, stock_repeats, export }.run(&script::read(&file)?, &session).await
        }
        Some(Action::Devices) => shell.list_devices(&session).await,
        Some(Action::Worker(worker)) => worker.run(&session).await,
    }
}

fn run_on_large_stacks(arguments: Arguments) -> Result<()> {
    let runtime =
        tokio::runtime::Builder::new_multi_thread().thread_stack_size(STACK_BYTES / 4).enable_all().build()?;
    let thread = std::thread::Builder::new().stack_size(STACK_BYTES).spawn(move || runtime.block_on(run(arguments)))?;
    thread.join().map_err(|_| exec_datafusion_err!("the statement hit a bug"))?
}

fn main() -> ExitCode {
    env_logger::Builder::from_env(env_logger::Env::default().default_filter_or("error,datafusion_bwd=warn")).init();
    match run_on_large_stacks(Arguments::parse()) {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) if error.to_string().contains("Broken pipe") => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("Error: {error}");
            ExitCode::FAILURE
        }
    }
}
