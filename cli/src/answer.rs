//! A small summary of a result, by which two results of any size are compared.

use std::sync::Arc;

use datafusion::arrow::array::{Array, ArrayRef, AsArray, RecordBatch};
use datafusion::arrow::compute::cast;
use datafusion::arrow::datatypes::{DataType, Float64Type};
use datafusion::arrow::util::display::array_value_to_string;
use datafusion::common::hash_utils::{RandomState, create_hashes};
use datafusion::common::{Result, exec_datafusion_err};

/// Float sums and averages depend on the order of their terms by about this much.
const TOLERANCE: f64 = 1e-9;

/// Ignores the order of the rows.
#[derive(Clone, Default)]
pub struct Answer {
    pub rows: usize,
    /// The values, where there is just one row.
    pub only_row: Option<Vec<String>>,
    types: Vec<DataType>,
    /// Of everything but finite floats.
    hash: u64,
    /// For each float column, a sum weighted by the rest of each row, and the sum of magnitudes.
    floats: Vec<[f64; 2]>,
}

impl Answer {
    pub fn of(batches: &[RecordBatch]) -> Result<Self> {
        // Threads would only disturb the next run of a small query.
        if let [batch] = batches
            && batch.num_rows() > 0
        {
            return Self::of_batch(batch);
        }
        let threads = std::thread::available_parallelism().map_or(1, usize::from);
        let mut answer = Self::default();
        std::thread::scope(|scope| {
            let shares = batches.chunks(batches.len().div_ceil(threads).max(1));
            let jobs: Vec<_> = shares
                .map(|share| scope.spawn(|| share.iter().map(Self::of_batch).collect::<Result<Vec<_>>>()))
                .collect();
            for job in jobs {
                job.join()
                    .map_err(|_| exec_datafusion_err!("comparing answers failed"))??
                    .into_iter()
                    .for_each(|part| answer.add(part));
            }
            Ok(Self { only_row: answer.only_row.take().filter(|_| answer.rows == 1), ..std::mem::take(&mut answer) })
        })
    }

    fn of_batch(batch: &RecordBatch) -> Result<Self> {
        let (floats, exact): (Vec<&ArrayRef>, Vec<_>) =
            batch.columns().iter().partition(|column| column.data_type().is_floating());
        let mut hashes = vec![0; batch.num_rows()];
        for column in exact {
            let mut own = vec![0; batch.num_rows()];
            create_hashes([Arc::clone(column)], &RandomState::with_seed(0), &mut own)?;
            hashes.iter_mut().zip(own).for_each(|(hash, own)| *hash = mix(*hash, own));
        }
        let mut sums = vec![[0.0; 2]; floats.len()];
        for (column, [weighted, magnitude]) in floats.into_iter().zip(&mut sums) {
            for (hash, value) in hashes.iter_mut().zip(cast(column, &DataType::Float64)?.as_primitive::<Float64Type>())
            {
                match value {
                    Some(value) if value.is_finite() => {
                        *weighted += value * (1.0 + (*hash >> 54) as f64 / 1024.0) / 4.0;
                        *magnitude += value.abs() / 4.0;
                    }
                    other => {
                        *hash = mix(*hash, other.map_or(1, |value| if value.is_nan() { 2 } else { value.to_bits() }))
                    }
                }
            }
        }
        let row = || batch.columns().iter().map(|column| array_value_to_string(column, 0)).collect::<Result<_, _>>();
        Ok(Self {
            rows: batch.num_rows(),
            only_row: (batch.num_rows() == 1).then(row).transpose()?,
            types: batch.columns().iter().map(|column| column.data_type().clone()).collect(),
            hash: hashes.into_iter().fold(0, u64::wrapping_add),
            floats: sums,
        })
    }

    fn add(&mut self, mut other: Self) {
        if other.rows > 0 {
            other
                .floats
                .iter_mut()
                .zip(&self.floats)
                .for_each(|(sums, own)| *sums = [sums[0] + own[0], sums[1] + own[1]]);
            *self = Self { rows: self.rows + other.rows, hash: self.hash.wrapping_add(other.hash), ..other };
        }
    }

    pub fn matches(&self, other: &Self) -> bool {
        let close = |(a, b): (&[f64; 2], &[f64; 2])| a[0] == b[0] || (a[0] - b[0]).abs() <= TOLERANCE * a[1].max(b[1]);
        (self.rows, self.hash, &self.types) == (other.rows, other.hash, &other.types)
            && self.floats.iter().zip(&other.floats).all(close)
    }
}

fn mix(hash: u64, value: u64) -> u64 {
    (hash.rotate_left(23) ^ value).wrapping_add(1).wrapping_mul(0x9E37_79B9_7F4A_7C15)
}
