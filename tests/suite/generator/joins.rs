//! Random joins of a table with copies of itself, so that all sides share their columns' names.

use std::sync::Arc;

use datafusion::arrow::datatypes::DataType;
use datafusion::common::tree_node::{Transformed, TreeNode};
use datafusion::common::{Column, JoinType, Result};
use datafusion::logical_expr::not_in_subquery;
use datafusion::prelude::{DataFrame, Expr, col, lit};
use rand::prelude::*;

use super::Query;
use super::queries::Queries;

#[derive(Clone, Copy, Debug)]
enum Keys {
    /// As they come, so that they may repeat.
    All,
    FirstRows,
    Unique,
}

#[derive(Debug)]
struct Join {
    name: String,
    /// `None` for NOT IN.
    kind: Option<JoinType>,
    filter: Expr,
    keys: Keys,
    key: Expr,
    own_key: Expr,
    condition: Option<Expr>,
    /// Joined with the dimension before that is joined itself.
    nested: Option<Box<Join>>,
}

impl Join {
    fn apply(&self, joined: DataFrame, rows: &DataFrame) -> Result<DataFrame> {
        let (own_key, dimension) = (self.own_key.clone(), rows.clone().filter(self.filter.clone())?);
        let dimension = match self.keys {
            _ if own_key == col("id") => dimension,
            Keys::All => dimension,
            Keys::FirstRows => dimension.filter(col("id").lt(lit(9i64)))?,
            Keys::Unique => {
                let columns = rows.schema().fields().iter().map(|field| col(field.name())).collect();
                let order = vec![own_key.clone().sort(true, true), col("id").sort(true, true)];
                // Stock's `first_value` fails on more groups than a dictionary's keys can number.
                let narrow = DataType::Dictionary(DataType::Int8.into(), DataType::Utf8.into());
                let dimension = match rows.schema().fields().iter().any(|field| *field.data_type() == narrow) {
                    true => dimension.filter(col("id").lt(lit(i64::from(i8::MAX))))?,
                    false => dimension,
                };
                dimension.distinct_on(vec![own_key.clone()], columns, Some(order))?
            }
        };
        let (dimension, own_key) = (dimension.alias(&self.name)?, qualified(own_key, || self.name.clone()));
        let dimension = self.nested.iter().try_fold(dimension, |dimension, nested| nested.apply(dimension, rows))?;
        match self.kind {
            Some(kind) => {
                let on = [self.key.clone().eq(own_key)].into_iter().chain(self.condition.clone());
                joined.join_on(dimension, kind, on)
            }
            None => {
                let keys = Arc::new(dimension.select([own_key])?.into_unoptimized_plan());
                joined.filter(not_in_subquery(self.key.clone(), keys))
            }
        }
    }
}

fn qualified(expr: Expr, mut table: impl FnMut() -> String) -> Expr {
    let qualify = |node| match node {
        Expr::Column(column) => Ok(Transformed::yes(Expr::Column(Column::new(Some(table()), column.name)))),
        other => Ok(Transformed::no(other)),
    };
    expr.transform_up(qualify).unwrap().data
}

impl Queries<'_> {
    /// An expression whose columns mostly come from one of `tables`.
    fn over(&mut self, tables: &[String], make: impl FnOnce(&mut Self) -> Expr) -> Expr {
        let (expr, usual) = (make(self), tables.choose(self.rng).unwrap());
        qualified(expr, || if self.rng.random_bool(0.2) { tables.choose(self.rng).unwrap() } else { usual }.clone())
    }

    fn join(&mut self, name: String, tables: &mut Vec<String>) -> Join {
        use JoinType::*;
        let (column, any) = (self.pick(|data_type| data_type.is_integer()).1, self.column());
        let has_strings = |data_type: &DataType| data_type.is_string() || matches!(data_type, DataType::Dictionary(..));
        let [text, other_text] = [(); 2].map(|()| self.pick(has_strings).1);
        let pairs = [
            (text.clone(), text.clone()),
            (text, other_text),
            (col("id"), col("id")),
            (column.clone(), col("id")),
            (col("id"), column.clone()),
            (column.clone(), column.clone()),
            (column.clone(), column),
            (col("c5"), col("c5")),
            (col("c0"), col("c4")),
            (any.clone(), any),
        ];
        let (key, own_key) = pairs.choose(self.rng).unwrap().clone();
        let key = self.over(tables, |_| key);
        let kinds = [Inner, Inner, Inner, Inner, Left, Left, Left, LeftSemi, LeftAnti].map(Some);
        let mut own_tables = vec![name.clone()];
        let nested = self.rng.random_bool(0.2).then(|| Box::new(self.join(format!("{name}n"), &mut own_tables)));
        let (kind, both) =
            (kinds.into_iter().chain([None]).choose(self.rng).unwrap(), [&tables[..], &own_tables].concat());
        let condition = self.rng.random_bool(0.15).then(|| self.over(&both, |queries| queries.predicate(0)));
        if matches!(kind, Some(Inner | Left)) {
            *tables = both;
        }
        let filter = if self.rng.random() { self.predicate(0) } else { lit(true) };
        let keys = if self.rng.random_bool(0.7) { Keys::Unique } else { Keys::FirstRows };
        Join { name, kind, filter, keys, key, own_key, condition, nested }
    }

    /// A query with `count` joins, and a description of it.
    pub fn joins(&mut self, count: usize) -> (Query, String) {
        let mut tables = vec!["t".to_owned()];
        let joins = (0..count).map(|index| self.join(format!("d{index}"), &mut tables)).collect();
        self.joined(joins, &tables, &tables)
    }

    /// The same for a join on repeated keys, whose aggregates and filter read the scanned table alone.
    pub fn join_of_groups(&mut self) -> (Query, String) {
        let key = if self.rng.random() { self.column() } else { col("id") % lit(5i64) };
        let tables = ["t", "d"].map(String::from);
        let join = Join {
            name: "d".into(),
            kind: [JoinType::Inner, JoinType::Left].into_iter().choose(self.rng),
            filter: col("id").lt(lit(60i64)),
            keys: Keys::All,
            key: qualified(key.clone(), || "t".into()),
            own_key: key,
            condition: None,
            nested: None,
        };
        self.joined(vec![join], &tables, &tables[..1])
    }

    /// Its keys read `tables`, and its filter and aggregates those that are `measured`.
    fn joined(&mut self, joins: Vec<Join>, tables: &[String], measured: &[String]) -> (Query, String) {
        let depth = self.rng.random_range(0..3);
        let filter = if depth == 2 { lit(true) } else { self.over(measured, |queries| queries.predicate(depth)) };
        let (mut keys, mut aggregates) = (Vec::new(), Vec::new());
        for index in 0..self.rng.random_range(0..3) {
            keys.push(self.over(tables, Self::key).alias(format!("key{index}")));
        }
        for index in 0..self.rng.random_range(0..3) {
            aggregates.push(self.over(measured, |queries| queries.aggregate(false)).alias(format!("aggregate{index}")));
        }
        let case = format!("{joins:?}, {filter}, {keys:?}, {aggregates:?}");
        let query = move |rows: DataFrame| {
            let joined = joins.iter().try_fold(rows.clone(), |joined, join| join.apply(joined, &rows))?;
            let joined = joined.filter(filter.clone())?;
            if keys.is_empty() && aggregates.is_empty() {
                return joined.select([col("t.id"), col("t.c1")]);
            }
            joined.aggregate(keys.clone(), aggregates.clone())
        };
        (Box::new(query), case)
    }
}
