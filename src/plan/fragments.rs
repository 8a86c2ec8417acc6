//! `LIKE '%one%two%'` as a search for each fragment in turn, in half the time of stock's regular expression.

use datafusion::arrow::array::{Array, ArrayAccessor, AsArray, BooleanArray};
use datafusion::arrow::datatypes::DataType;
use datafusion::physical_expr::expressions::LikeExpr;
use memchr::memmem::Finder;

use super::translate::{Expression, column_of, literal};

pub(super) struct Fragments {
    finders: Vec<Finder<'static>>,
    negated: bool,
}

impl Fragments {
    /// `None` unless `expr` is such a test of a column.
    pub fn of(expr: &Expression) -> Option<Self> {
        let like = expr.downcast_ref::<LikeExpr>().filter(|like| !like.case_insensitive())?;
        let pattern = column_of(like.expr()).and(literal(like.pattern()))?.try_as_str()??;
        let fragments = pattern.strip_prefix('%')?.strip_suffix('%').filter(|inner| !inner.contains(['_', '\\']))?;
        let finders = fragments.split('%').map(|fragment| Finder::new(fragment).into_owned());
        // Stock searches for a single fragment in the same way.
        fragments.contains('%').then(|| Self { finders: finders.collect(), negated: like.negated() })
    }

    /// `None` for a dictionary, whose values stock tests only once each.
    pub fn test(&self, column: &dyn Array) -> Option<BooleanArray> {
        match column.data_type() {
            DataType::Utf8 => Some(self.test_strings(column.as_string::<i32>())),
            DataType::LargeUtf8 => Some(self.test_strings(column.as_string::<i64>())),
            _ => column.as_string_view_opt().map(|strings| self.test_strings(strings)),
        }
    }

    fn test_strings<'a>(&self, strings: impl ArrayAccessor<Item = &'a str>) -> BooleanArray {
        let after = |text: &'a [u8], finder: &Finder| Some(&text[finder.find(text)? + finder.needle().len()..]);
        BooleanArray::from_unary(strings, |text| {
            self.finders.iter().try_fold(text.as_bytes(), after).is_some() != self.negated
        })
    }
}

#[cfg(test)]
mod tests {
    use std::sync::Arc;

    use datafusion::arrow::array::{RecordBatch, StringArray};
    use datafusion::physical_expr::expressions::{Column, lit};
    use rand::prelude::*;

    use super::*;

    #[test]
    fn fragments_agree_with_stock() {
        let (mut rng, mut taken) = (StdRng::seed_from_u64(0), 0);
        let mut text = |length: usize| -> String {
            let letters = ['a', 'a', 'b', 'b', 'é', '\n', '%', '%', '_', '\\'];
            (0..rng.random_range(0..length)).map(|_| letters[rng.random_range(0..letters.len())]).collect()
        };
        let strings: StringArray = (0..200).map(|row| (row % 9 > 0).then(|| text(14))).collect();
        let batch = RecordBatch::try_from_iter([("s", Arc::new(strings) as _)]).unwrap();
        for case in 0..600 {
            let pattern = lit(format!("%{}%", text(6)));
            let like: Expression =
                Arc::new(LikeExpr::new(case % 2 == 0, false, Arc::new(Column::new("s", 0)), pattern));
            if let Some(ours) = Fragments::of(&like).and_then(|fragments| fragments.test(batch.column(0))) {
                assert_eq!(&ours, like.evaluate(&batch).unwrap().into_array(200).unwrap().as_boolean(), "{like}");
                taken += 1;
            }
        }
        assert!(taken > 20);
    }
}
