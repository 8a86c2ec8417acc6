//! How many of each column's bits go to the devices.

use std::fmt::{Display, Formatter};
use std::str::FromStr;

use datafusion::arrow::datatypes::Schema;
use datafusion::common::{DataFusionError, Result, plan_datafusion_err, plan_err};

/// What a [`Split`] asks for one column.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Bits {
    /// All bits where they fit the device, else as many as placement can spare.
    #[default]
    Auto,
    /// This many leading bits, from 0 to 64, capped at the column's width.
    Leading(u32),
    /// The column is not decomposed.
    Off,
}

/// The [`Bits`] of a table's columns. The default leaves them all to placement.
///
/// ```
/// use datafusion_bwd::{Bits, Split};
///
/// let split = Split::default().with_column("lon", Bits::Leading(12)).with_others(Bits::Off);
/// assert_eq!(split, "lon=12, *=off".parse()?);
/// # Ok::<(), datafusion::error::DataFusionError>(())
/// ```
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Split {
    columns: Vec<(String, Bits)>,
    others: Bits,
}

impl Split {
    /// Sets the bits of one column.
    pub fn with_column(mut self, name: impl Into<String>, bits: Bits) -> Self {
        self.columns.push((name.into(), bits));
        self
    }

    /// Sets the bits of all columns that are not named.
    pub fn with_others(self, others: Bits) -> Self {
        Self { others, ..self }
    }

    /// The bits of each column of `schema`.
    pub(super) fn resolve(&self, schema: &Schema) -> Result<Vec<Choice>> {
        let mut named = vec![None; schema.fields().len()];
        for (name, bits) in &self.columns {
            let Ok(column) = schema.index_of(name).or_else(|_| schema.index_of(&name.to_lowercase())) else {
                let names: Vec<_> = schema.fields().iter().map(|field| field.name().as_str()).collect();
                return plan_err!("the split names the column '{name}', but the table has only: {}", names.join(", "));
            };
            if named[column].replace(*bits).is_some() {
                return plan_err!("the split names the column '{name}' twice");
            }
        }
        let choose = |bits: Option<Bits>| match bits.unwrap_or(self.others) {
            Bits::Leading(too_many @ 65..) => Err(bad_bits(&too_many.to_string())),
            chosen => Ok(Choice { bits: chosen, named: bits.is_some() }),
        };
        named.into_iter().map(choose).collect()
    }
}

/// What a split comes to for one column.
#[derive(Clone, Copy)]
pub(super) struct Choice {
    pub bits: Bits,
    /// Whether it names the column, as against `*`.
    pub named: bool,
}

fn bad_bits(text: &str) -> DataFusionError {
    plan_datafusion_err!("the bits in a split must be a whole number from 0 to 64, 'auto' or 'off', not '{text}'")
}

impl Display for Bits {
    fn fmt(&self, f: &mut Formatter) -> std::fmt::Result {
        match self {
            Self::Auto => f.write_str("auto"),
            Self::Leading(bits) => write!(f, "{bits}"),
            Self::Off => f.write_str("off"),
        }
    }
}

impl Display for Split {
    /// Writes what [`Self::from_str`] reads.
    fn fmt(&self, f: &mut Formatter) -> std::fmt::Result {
        self.columns.iter().try_for_each(|(name, bits)| write!(f, "\"{}\"={bits}, ", name.replace('"', "\"\"")))?;
        write!(f, "*={}", self.others)
    }
}

impl FromStr for Split {
    type Err = DataFusionError;

    /// Reads `column=BITS, *=BITS`. A name in double quotes may hold any character.
    fn from_str(text: &str) -> Result<Self> {
        let mut quoted = false;
        let items = text.split(|character| {
            quoted ^= character == '"';
            character == ',' && !quoted
        });
        let mut split = Self::default();
        for item in items.map(str::trim).filter(|item| !item.is_empty()) {
            let Some((name, bits)) = item.rsplit_once('=') else {
                return plan_err!("a split is a list of column=BITS, such as 'lon=12, *=16', but it has '{item}'");
            };
            let bits = match bits.trim().to_lowercase().as_str() {
                "auto" => Bits::Auto,
                "off" => Bits::Off,
                number => {
                    Bits::Leading(number.parse().ok().filter(|bits| *bits <= 64).ok_or_else(|| bad_bits(bits.trim()))?)
                }
            };
            split = match name.trim() {
                "*" => split.with_others(bits),
                name => split.with_column(
                    name.strip_prefix('"')
                        .and_then(|name| name.strip_suffix('"'))
                        .map_or(name.into(), |name| name.replace("\"\"", "\"")),
                    bits,
                ),
            };
        }
        Ok(split)
    }
}
