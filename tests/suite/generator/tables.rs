//! Random tables: every type, NULLs, skew, sliced arrays and awkward lengths.

use std::sync::Arc;

use datafusion::arrow::array::*;
use datafusion::arrow::buffer::{Buffer, NullBuffer};
use datafusion::arrow::compute::cast;
use datafusion::arrow::datatypes::{DataType, Field, Schema, SchemaRef, TimeUnit, i256};
use datafusion::common::ScalarValue;
use rand::prelude::*;

const LENGTHS: [usize; 12] = [0, 1, 31, 33, 255, 257, 512, 1000, 4097, 9000, 32769, 70_001];

pub fn all_types() -> Vec<DataType> {
    use DataType::*;
    use TimeUnit::*;
    let dictionary = |key, value| Dictionary(Box::new(key), Box::new(value));
    let zoned = |unit, zone: &str| Timestamp(unit, Some(zone.into()));
    vec![
        Int8,
        Int16,
        Int32,
        Int32,
        Int32,
        Int64,
        Int64,
        UInt8,
        UInt16,
        UInt32,
        UInt64,
        Float32,
        Float64,
        Float64,
        Boolean,
        Decimal32(9, 2),
        Decimal64(15, 3),
        Decimal128(15, 2),
        Decimal128(38, 0),
        Decimal256(50, 4),
        Date32,
        Date64,
        Timestamp(Second, None),
        Timestamp(Nanosecond, None),
        zoned(Millisecond, "UTC"),
        zoned(Microsecond, "Europe/Berlin"),
        zoned(Second, "+05:45"),
        Time32(Second),
        Time64(Nanosecond),
        Duration(Millisecond),
        Utf8,
        LargeUtf8,
        Utf8View,
        dictionary(Int8, Utf8),
        dictionary(UInt32, LargeUtf8),
        Binary,
    ]
}

/// The stored integers that a type may hold.
fn key_range(data_type: &DataType) -> (i128, i128) {
    use DataType::*;
    let per_second = |unit: &TimeUnit| 1000i128.pow(*unit as u32);
    match data_type {
        Decimal32(digits, _) | Decimal64(digits, _) | Decimal128(digits, _) | Decimal256(digits, _) => {
            let limit = 10i128.pow((*digits).min(22).into()) - 1;
            (-limit, limit)
        }
        Date32 => (-30_000, 40_000),
        Date64 => (-1 << 41, 1 << 41),
        Timestamp(unit, _) => (-per_second(unit) << 28, per_second(unit) << 31),
        Time32(unit) | Time64(unit) => (0, 86_400 * per_second(unit) - 1),
        _ => {
            let bits = 8 * data_type.primitive_width().unwrap();
            if data_type.is_unsigned_integer() {
                (0, (1 << bits) - 1)
            } else {
                (-1 << (bits - 1), (1 << (bits - 1)) - 1)
            }
        }
    }
}

fn keys(rng: &mut StdRng, (min, max): (i128, i128), rows: usize) -> Vec<i128> {
    let width = if rng.random_bool(0.4) { rng.random_range(0..8) } else { rng.random_range(0..=65) };
    let step = *[1, 1, 1, 2, 100, 86_400].choose(rng).unwrap().min(&(max - min));
    let span = ((1i128 << width) - 1).min((max - min) / step);
    let base =
        [min, max - span * step, (-span * step / 2).clamp(min, max - span * step), 0.clamp(min, max - span * step)]
            [rng.random_range(0..4)];
    let shape = rng.random_range(0..7);
    let code = |row: usize| match shape {
        0 => span * row as i128 / rows as i128,
        1 => ((span as f64 + 1.0).powf(rng.random()) as i128 - 1).clamp(0, span),
        2 if rng.random_bool(0.002) => span,
        2 => rng.random_range(0..=span.min(5000)),
        3 if rng.random_bool(0.6) => span / 3,
        _ => rng.random_range(0..=span),
    };
    (0..rows).map(code).map(|code| base + code * step).collect()
}

fn floats(rng: &mut StdRng, rows: usize) -> Vec<f64> {
    let odd = [0.0, -0.0, f64::NAN, -f64::NAN, f64::INFINITY, f64::NEG_INFINITY, 1e-42, 1.5, -1.5];
    let (odd, shape) = (&odd[..[0, 0, 2, odd.len()][rng.random_range(0..4)]], rng.random_range(0..5));
    let (greatest, divisor) = (10i64.pow(rng.random_range(1..16)), 10f64.powi(rng.random_range(0..5)));
    let float = |_| match odd.choose(rng) {
        Some(odd) if rng.random_bool(0.1) => *odd,
        _ if shape == 0 => f64::from(rng.random_range(-20..20)) / 4.0,
        _ if shape == 1 => 1013.0 + rng.random::<f64>(),
        _ if shape > 2 => rng.random_range(-greatest / 8..greatest) as f64 / divisor,
        _ => (rng.random::<f64>() * 30.0 - 10.0).exp(),
    };
    (0..rows).map(float).collect()
}

fn array(rng: &mut StdRng, data_type: &DataType, rows: usize) -> ArrayRef {
    let share = [0.0, 0.0, 0.0, 0.01, 0.3, 0.3, 1.0][rng.random_range(0..7)];
    let nulls: NullBuffer = (0..rows).map(|_| !rng.random_bool(share)).collect();
    let plain: ArrayRef = match data_type {
        DataType::Boolean => {
            Arc::new(BooleanArray::new((0..rows).map(|_| rng.random_bool(0.3)).collect(), Some(nulls)))
        }
        DataType::Float32 | DataType::Float64 => Arc::new(Float64Array::new(floats(rng, rows).into(), Some(nulls))),
        _ if data_type.primitive_width().is_none() => {
            let distinct = [1, 3, 40, 100][rng.random_range(0..4)];
            let word =
                |number: usize| format!("{}{}", ["", "a", "Ab", "a long string, é ", "%"][number % 5], number / 5);
            Arc::new(
                nulls.iter().map(|valid| valid.then(|| word(rng.random_range(0..distinct)))).collect::<StringArray>(),
            )
        }
        _ => {
            let (range, width) = (key_range(data_type), data_type.primitive_width().unwrap());
            // Extreme values lie under the NULLs.
            let keys =
                keys(rng, range, rows).into_iter().zip(&nulls).map(|(key, valid)| if valid { key } else { range.1 });
            let bytes: Vec<u8> =
                keys.flat_map(|key| i256::from_i128(key).to_le_bytes().into_iter().take(width)).collect();
            return make_array(
                ArrayData::builder(data_type.clone())
                    .len(rows)
                    .add_buffer(Buffer::from(&bytes[..]))
                    .nulls(Some(nulls))
                    .build()
                    .unwrap(),
            );
        }
    };
    cast(&plain, data_type).unwrap()
}

pub struct Table {
    pub schema: SchemaRef,
    /// The batches of the first load, and of each later INSERT.
    pub loads: Vec<Vec<RecordBatch>>,
    pub split: String,
}

impl Table {
    /// Column 0 is `id`, the row's number. Some columns share a type, so that they can be compared.
    pub fn random(rng: &mut StdRng, max_rows: usize) -> Self {
        let mut types: Vec<_> = (0..4).map(|_| all_types().choose(rng).unwrap().clone()).collect();
        types.extend([
            types[0].clone(),
            [DataType::Int32, DataType::Int64, DataType::Decimal128(15, 2)].choose(rng).unwrap().clone(),
        ]);
        let fields =
            types.iter().enumerate().map(|(index, data_type)| Field::new(format!("c{index}"), data_type.clone(), true));
        let schema = Arc::new(Schema::new(
            [Field::new("id", DataType::Int64, false)].into_iter().chain(fields).collect::<Vec<_>>(),
        ));
        let (mut loads, mut next_id, seeds) = (Vec::new(), 0, types.iter().map(|_| rng.random()).collect::<Vec<u64>>());
        for _ in 0..rng.random_range(1..=3) {
            let (rows, skipped) = ((*LENGTHS.choose(rng).unwrap()).min(max_rows), rng.random_range(0..11));
            let ids: ArrayRef = Arc::new(Int64Array::from_iter_values(
                (0..rows + skipped).map(|row| (next_id + row) as i64 - skipped as i64),
            ));
            // A later load is like the first in some columns, and quite different in others.
            let columns = types.iter().zip(&seeds).map(|(data_type, &seed)| {
                array(
                    &mut StdRng::seed_from_u64(if rng.random_bool(0.7) { seed } else { rng.random() }),
                    data_type,
                    rows + skipped,
                )
            });
            let whole = RecordBatch::try_new(Arc::clone(&schema), [ids].into_iter().chain(columns).collect()).unwrap();
            let size = [700, 8192, 100_000][rng.random_range(0..3)];
            loads.push(
                (0..rows).step_by(size).map(|start| whole.slice(skipped + start, size.min(rows - start))).collect(),
            );
            next_id += rows;
        }
        let whole = rng.random_bool(0.35);
        let mut bits =
            || if whole || rng.random_bool(0.3) { 64 } else { rng.random_range(0..=64) >> rng.random_range(0..5) };
        let split = (0..types.len()).map(|index| format!("c{index}={}", bits())).collect::<Vec<_>>().join(", ");
        Self { schema, loads, split }
    }

    /// A value that a column holds, or NULL.
    pub fn value(&self, rng: &mut StdRng, column: usize) -> ScalarValue {
        match self.loads.choose(rng).unwrap().choose(rng) {
            Some(batch) => {
                ScalarValue::try_from_array(batch.column(column), rng.random_range(0..batch.num_rows())).unwrap()
            }
            None => ScalarValue::try_new_null(self.schema.field(column).data_type()).unwrap(),
        }
    }
}
