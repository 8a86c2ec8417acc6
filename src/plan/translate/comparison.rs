//! Comparisons and IN lists, as sets of ranks or as comparisons on a common scale.

use std::sync::Arc;

use datafusion::arrow::array::{ArrayRef, AsArray};
use datafusion::arrow::compute::{cast, concat};
use datafusion::arrow::datatypes::DataType;
use datafusion::common::ScalarValue;
use datafusion::logical_expr::Operator;
use datafusion::physical_expr::expressions::{BinaryExpr, InListExpr};

use super::keys::{Numbering, ordinals};
use super::monotone::Monotone;
use super::{Expression, Scope, Translated, literal, refuse};
use crate::column::{Encoding, Layout, scalar_key};
use crate::program::{Comparison, Operand, Predicate};

/// The keys of -0.0 and +0.0, which comparison operators take as equal. IN does not.
const ZEROS: [i128; 2] = [-1, 0];
/// Among more strings than this, hashing finds an equal one faster than searching does.
const MAX_SEARCHED_STRINGS: usize = 64;

/// The key of a literal that `side` is compared with. `None` for NULL.
fn literal_key(side: &Monotone, value: &ScalarValue) -> Translated<Option<i128>> {
    let is_nan = matches!(value, ScalarValue::Float32(Some(v)) if v.is_nan())
        || matches!(value, ScalarValue::Float64(Some(v)) if v.is_nan());
    match scalar_key(value) {
        _ if value.is_null() => Ok(None),
        // Casts change the payloads by which NaNs are ordered among themselves.
        Some(_) if is_nan && side.is_cast_float() => refuse("it compares a cast float with NaN"),
        Some(key) if value.data_type() == side.data_type => Ok(Some(key)),
        _ => refuse("its literal has another type than its column"),
    }
}

/// Each string after its first four bytes as a number, which decides most comparisons.
fn with_prefixes(strings: &ArrayRef) -> impl Iterator<Item = (u32, Option<&str>)> {
    let strings = strings.as_string_view();
    strings.views().iter().map(|view| ((view >> 32) as u32).swap_bytes()).zip(strings)
}

/// Numbers that compare like the strings, from one array of views to the other.
fn common_numbers(left: &ArrayRef, right: &ArrayRef, numbering: Numbering) -> Translated<(Vec<u32>, Vec<u32>)> {
    if left.len() < right.len() {
        return common_numbers(right, left, numbering).map(|(right, left)| (left, right));
    } else if numbering == Numbering::Any && right.len() > MAX_SEARCHED_STRINGS {
        let (mut numbers, _) = ordinals(&concat(&[left, right])?, numbering)?;
        let right = numbers.split_off(left.len());
        return Ok((numbers, right));
    }
    // Only the fewer strings are sorted. They get the odd numbers, and the gaps between them the even.
    let (places, sorted) = ordinals(right, Numbering::Ascending)?;
    let sorted: Vec<_> = with_prefixes(&sorted).collect();
    let mut gap = 0;
    let number = |string| {
        // A dictionary's strings mostly ascend, and so fall into the same gap as the last.
        if sorted[..gap].last().is_some_and(|below| *below >= string)
            || sorted.get(gap).is_some_and(|above| *above < string)
        {
            gap = sorted.partition_point(|other| *other < string);
        }
        (2 * gap + usize::from(sorted.get(gap) == Some(&string))) as u32
    };
    Ok((with_prefixes(left).map(number).collect(), places.iter().map(|place| 2 * place + 1).collect()))
}

/// A comparison by `operator`, made of a `test` for `left < right` or, if it is told so, `left = right`.
pub(super) fn oriented<T>(
    mut sides: [T; 2],
    operator: Operator,
    test: impl FnOnce([T; 2], bool) -> Predicate,
) -> Predicate {
    if matches!(operator, Operator::Gt | Operator::LtEq) {
        sides.reverse();
    }
    let test = test(sides, matches!(operator, Operator::Eq | Operator::NotEq));
    if matches!(operator, Operator::Eq | Operator::Lt | Operator::Gt) { test } else { !test }
}

impl Scope<'_> {
    /// The rows where a comparison holds if neither side is NULL, and the rows where each side is
    /// not. IS DISTINCT FROM and its negation are taken as `=`.
    pub(super) fn compare(&self, binary: &BinaryExpr) -> Translated<(Predicate, [Predicate; 2])> {
        let operator = match *binary.op() {
            Operator::IsDistinctFrom | Operator::IsNotDistinctFrom => Operator::Eq,
            operator @ (Operator::Eq
            | Operator::NotEq
            | Operator::Lt
            | Operator::LtEq
            | Operator::Gt
            | Operator::GtEq) => operator,
            _ => return refuse("it is no comparison"),
        };
        let plain = match (literal(binary.left()), literal(binary.right())) {
            (_, Some(value)) => self.compare_with_literal(binary.left(), operator, value),
            (Some(value), _) => self.compare_with_literal(binary.right(), operator.swap().unwrap_or(operator), value),
            _ => self.compare_columns([binary.left(), binary.right()], operator),
        };
        plain.or_else(|_| self.compare_computed([binary.left(), binary.right()], operator))
    }

    fn compare_with_literal(
        &self,
        side: &Expression,
        operator: Operator,
        value: &ScalarValue,
    ) -> Translated<(Predicate, [Predicate; 2])> {
        let side = Monotone::new(*self, side)?;
        let valid = self.not_null(side.column);
        let Some(key) = literal_key(&side, value)? else { return Ok((!Predicate::TRUE, [valid, !Predicate::TRUE])) };
        let [first, last] = if side.data_type.is_floating() && ZEROS.contains(&key) { ZEROS } else { [key; 2] };
        let (below, above) = ([i128::MIN, first.saturating_sub(1)], [last.saturating_add(1), i128::MAX]);
        let keys = match operator {
            Operator::Lt => vec![below],
            Operator::LtEq => vec![[i128::MIN, last]],
            Operator::Gt => vec![above],
            Operator::GtEq => vec![[first, i128::MAX]],
            Operator::NotEq => vec![below, above],
            _ => vec![[first, last]],
        };
        Ok((self.member(side.column, side.ranks(&keys)?, false), [valid, Predicate::TRUE]))
    }

    /// The rows where the list holds the value if `found`, or else surely does not.
    pub(super) fn in_list(&self, list: &InListExpr, found: bool) -> Translated<Predicate> {
        let side = Monotone::new(*self, list.expr())?;
        let (mut keys, mut has_null, mut parts) = (Vec::with_capacity(list.len()), false, Vec::new());
        for item in list.list() {
            match literal(item) {
                Some(value) => match literal_key(&side, value)? {
                    Some(key) => keys.push([key; 2]),
                    None => has_null = true,
                },
                None if side.data_type.is_floating() => return refuse("its list of floats is not constant"),
                None => {
                    let (holds, valid) =
                        self.compare_columns([list.expr(), item], if found { Operator::Eq } else { Operator::NotEq })?;
                    parts.push(Predicate::all([holds].into_iter().chain(valid)));
                }
            }
        }
        let listed = self.member(side.column, side.ranks(&keys)?, false);
        Ok(match found {
            true => Predicate::any([listed].into_iter().chain(parts)),
            false => Predicate::all(
                [!listed, self.not_null(side.column), Predicate::constant(!has_null)].into_iter().chain(parts),
            ),
        })
    }

    fn compare_columns(&self, sides: [&Expression; 2], operator: Operator) -> Translated<(Predicate, [Predicate; 2])> {
        let data_type = self.data_type(sides[0])?;
        if data_type != self.data_type(sides[1])? {
            return refuse("its sides have different types");
        }
        let equality = matches!(operator, Operator::Eq | Operator::NotEq);
        let numbering = if equality { Numbering::Any } else { Numbering::Ascending };
        let (operands, negative_zero) = match Layout::of(&data_type) {
            Some(Layout::Text) => (self.string_operands(sides, numbering)?, None),
            _ => self.scaled_operands(sides)?,
        };
        let valid = operands.each_ref().map(|operand| self.not_null(operand.column));
        let test = |operands, equality| Predicate::Compare(Arc::new(Comparison { operands, equality, negative_zero }));
        Ok((oriented(operands, operator, test), valid))
    }

    /// Measures both sides' keys from the least of them. Doubles without places in common are compared by their bits.
    fn scaled_operands(&self, sides: [&Expression; 2]) -> Translated<([Operand; 2], Option<u64>)> {
        let sides = [Monotone::new(*self, sides[0])?, Monotone::new(*self, sides[1])?];
        let own = sides.each_ref().map(|side| side.domain);
        let (domains, is_mixed) = Encoding::aligned(own).map_or((own, true), |aligned| (aligned, false));
        let ends = |side: usize| {
            sides[side].factor.map(|factor| [domains[side].base * factor, domains[side].max_key() * factor])
        };
        let [Some(left), Some(right)] = [0, 1].map(ends) else {
            return refuse("it compares columns through a cast that rounds or makes floats");
        };
        let [least, greatest] = if is_mixed {
            [i64::MIN, i64::MAX].map(i128::from)
        } else {
            [left[0].min(right[0]), left[1].max(right[1])]
        };
        if greatest.checked_sub(least).is_none_or(|span| span > u64::MAX.into()) {
            return refuse("its columns span more than 64 bits together");
        }
        let operand = |side: &Monotone, [first, last]: [i128; 2]| {
            let scale = ((last - first) as u64).checked_div(side.domain.max_code).unwrap_or(1);
            let places = side.domain.places.filter(|_| is_mixed);
            Operand { places, ..Operand::linear(side.column, scale, (first - least) as u64) }
        };
        let has_bits = sides[0].data_type.is_floating() && domains.iter().any(|domain| domain.places.is_none());
        let has_zeros = has_bits && least <= ZEROS[0] && ZEROS[1] <= greatest;
        Ok(([operand(&sides[0], left), operand(&sides[1], right)], has_zeros.then(|| (ZEROS[0] - least) as u64)))
    }

    /// Numbers the strings of both sides together.
    fn string_operands(&self, sides: [&Expression; 2], numbering: Numbering) -> Translated<[Operand; 2]> {
        let strings = |side: &Expression| {
            let Some(column) = self.only_column(side).filter(|&column| self.layout(column) == Some(Layout::Text))
            else {
                return refuse("it is no comparison of a column");
            };
            let (ranks, values) = (self.domain(column)?.max_code as usize + 1, self.tabulate(side, column)?);
            let nulls = values.logical_nulls();
            let is_null = |index| nulls.as_ref().is_some_and(|nulls| nulls.is_null(index));
            let has_strings = self.values(column, &[Some(0)])?.logical_null_count() == 0;
            if has_strings && (0..values.len()).any(|index| is_null(index) != (index == ranks)) {
                return refuse("it compares strings through a function that changes NULLs");
            }
            Ok((column, cast(&values.slice(0, ranks), &DataType::Utf8View)?))
        };
        let (left, right) = (strings(sides[0])?, strings(sides[1])?);
        let tables = common_numbers(&left.1, &right.1, numbering)?;
        Ok([(left.0, tables.0), (right.0, tables.1)]
            .map(|(column, table)| Operand { table: Some(table.into()), ..Operand::linear(column, 1, 0) }))
    }
}
