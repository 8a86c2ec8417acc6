//! The interactive shell, on a terminal.
#![cfg(unix)]

use std::path::Path;
use std::process::Command;

use rexpect::session::{PtySession, spawn_command};

struct Shell(PtySession);

impl Shell {
    fn start(folder: &Path, terminal: &str) -> Self {
        let mut command = Command::new(env!("CARGO_BIN_EXE_bwd"));
        command.arg("-q").current_dir(folder).env("HOME", folder).env("TERM", terminal);
        let mut shell = Self(spawn_command(command, Some(120_000)).unwrap());
        shell.output();
        shell
    }

    /// All that is printed before the next prompt.
    fn output(&mut self) -> String {
        self.0.exp_string("> ").unwrap()
    }

    fn enter(&mut self, line: &str) -> String {
        self.0.send_line(line).unwrap();
        self.output()
    }
}

#[test]
fn only_tables_are_cut_short() {
    let folder = tempfile::tempdir().unwrap();
    let mut shell = Shell::start(folder.path(), "dumb");
    shell.enter("SET datafusion.execution.batch_size = 100;");
    for (format, rows) in [("csv", 1000), ("table", 40), ("json", 1000)] {
        shell.enter(&format!("\\pset format {format}"));
        assert_eq!(shell.enter("SELECT 7 AS n\nFROM range(1000);").matches('7').count(), rows, "{format}");
    }
}

#[test]
fn a_file_is_read_whole_or_refused() {
    let folder = tempfile::tempdir().unwrap();
    std::fs::write(
        folder.path().join("two  spaces.sql"),
        "\u{FEFF}SELECT 6 * 7;\r\nSELECT length('\n-- kept\n') * 111;",
    )
    .unwrap();
    std::fs::write(folder.path().join("latin.sql"), b"SELECT 6 * 7;\n-- caf\xE9\nSELECT 1;").unwrap();
    let mut shell = Shell::start(folder.path(), "dumb");
    let output = shell.enter("\\i two  spaces.sql");
    assert!(output.contains("42") && output.contains("999"), "{output}");
    let output = shell.enter("\\i latin.sql");
    assert!(output.contains("cannot read latin.sql") && !output.contains("42"), "{output}");
}

#[test]
fn the_shell_outlives_errors_and_interruptions_and_keeps_its_history() {
    let folder = tempfile::tempdir().unwrap();
    let mut shell = Shell::start(folder.path(), "dumb");
    assert!(shell.enter("SELECT * FROM nowhere;").contains("nowhere' not found"));
    assert!(shell.enter("\\pset border 2").contains("is no command"));
    shell.0.send_line("SELECT 6 * 7; SELECT max(value % 9) FROM range(1000000000000000);").unwrap();
    shell.0.exp_string("42").unwrap();
    shell.0.send_control('c').unwrap();
    assert!(shell.output().contains("interrupted"));
    assert!(shell.enter("SELECT 9 * 111;").contains("999"));
    shell.0.send_line("\\q").unwrap();
    shell.0.exp_eof().unwrap();
    assert!(std::fs::read_to_string(folder.path().join(".history")).unwrap().contains("SELECT 9 * 111;"));
}

#[test]
fn lines_that_arrive_together_all_run() {
    let folder = tempfile::tempdir().unwrap();
    let mut shell = Shell::start(folder.path(), "xterm");
    shell.0.send_line("SELECT 7 * 111;\nSELECT 8 * 111;\nSELECT 9 * 111;").unwrap();
    for answer in ["777", "888", "999"] {
        shell.0.exp_string(answer).unwrap();
    }
}
