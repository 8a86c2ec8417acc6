//! What EXPLAIN shows of an operator.

use std::fmt::{Display, Formatter, Result};

use datafusion::physical_expr_common::physical_expr::fmt_sql;
use datafusion::physical_plan::DisplayFormatType;

use super::translate::Expression;
use crate::table::Execution;

/// Longer expressions are cut short.
const MAX_CHARACTERS: usize = 400;

pub(super) fn sql(expr: &Expression) -> String {
    let text = fmt_sql(expr.as_ref()).to_string();
    text.char_indices().nth(MAX_CHARACTERS).map_or_else(|| text.clone(), |(end, _)| format!("{}...", &text[..end]))
}

#[derive(Clone, Default)]
pub(crate) struct Facts(Vec<(&'static str, String)>);

impl Facts {
    pub fn add(&mut self, name: &'static str, value: impl Display) {
        self.0.push((name, value.to_string()));
    }

    /// Adds nothing for an empty list.
    pub fn list(&mut self, name: &'static str, items: impl IntoIterator<Item = impl Display>) {
        let items: Vec<_> = items.into_iter().map(|item| item.to_string()).collect();
        if !items.is_empty() {
            self.add(name, format!("[{}]", items.join(", ")));
        }
    }

    /// Where work on `rows` rows will run or, once it has, where it did.
    pub fn place(&mut self, execution: &Execution, rows: usize) {
        let (used, detours) = (execution.metrics.devices.lock().clone(), execution.metrics.detours.lock().clone());
        let place = match execution.devices(rows) {
            _ if !used.is_empty() => used.iter().map(|(_, name)| *name).collect::<Vec<_>>().join(" + "),
            _ if rows == 0 && execution.devices(usize::MAX).is_ok() => "CPU (a device has no row to test)".into(),
            Err(why) => format!("CPU ({why})"),
            Ok(_) if execution.metrics.cpu_rows.value() > 0 => "CPU".into(),
            Ok(devices) => devices.iter().map(|device| device.info.name.as_str()).collect::<Vec<_>>().join(" + "),
        };
        self.add("runs_on", place);
        self.list("detours", detours);
    }

    pub fn write(self, name: &str, format: DisplayFormatType, f: &mut Formatter) -> Result {
        if format == DisplayFormatType::TreeRender {
            return self.0.iter().try_for_each(|(name, value)| writeln!(f, "{name}={value}"));
        }
        write!(f, "{name}: {self}")
    }
}

impl Display for Facts {
    fn fmt(&self, f: &mut Formatter) -> Result {
        let facts: Vec<_> = self.0.iter().map(|(name, value)| format!("{name}={value}")).collect();
        f.write_str(&facts.join(", "))
    }
}
