//! Which output formats may leave rows out.

use datafusion_cli::print_format::PrintFormat;
use datafusion_cli::print_options::MaxRows;

/// The other formats are for programs to read.
pub fn is_table(format: PrintFormat) -> bool {
    matches!(format, PrintFormat::Automatic | PrintFormat::Table)
}

/// datafusion-cli cuts every format short, but says so only under a table.
pub fn row_limit(format: PrintFormat, table_rows: MaxRows) -> MaxRows {
    if is_table(format) { table_rows } else { MaxRows::Unlimited }
}
