//! `tpch('table', scale)`: generated TPC-H rows, for the benchmark suites.

use std::sync::Arc;

use datafusion::arrow::datatypes::SchemaRef;
use datafusion::catalog::streaming::StreamingTable;
use datafusion::catalog::{TableFunctionArgs, TableFunctionImpl, TableProvider};
use datafusion::common::{Result, ScalarValue, plan_err};
use datafusion::execution::{SendableRecordBatchStream, TaskContext};
use datafusion::physical_plan::stream::RecordBatchStreamAdapter;
use datafusion::physical_plan::streaming::PartitionStream;
use futures::{StreamExt, stream};
use tpchgen::generators::*;
use tpchgen_arrow::*;

const USAGE: &str = "tpch('table', scale) takes a scale factor from 0.001 to 10000 and one of lineitem, orders, customer, part, partsupp, supplier, nation and region";

#[derive(Debug)]
pub struct Tpch;

#[derive(Debug)]
struct Part {
    generate: Generate,
    schema: SchemaRef,
    scale: f64,
    /// From 1.
    number: i32,
    count: i32,
}

type Generate = fn(f64, i32, i32) -> Box<dyn datafusion::arrow::array::RecordBatchReader + Send>;

impl PartitionStream for Part {
    fn schema(&self) -> &SchemaRef {
        &self.schema
    }

    fn execute(&self, _: Arc<TaskContext>) -> SendableRecordBatchStream {
        let batches = stream::iter((self.generate)(self.scale, self.number, self.count)).map(|batch| Ok(batch?));
        Box::pin(RecordBatchStreamAdapter::new(Arc::clone(&self.schema), batches))
    }
}

impl TableFunctionImpl for Tpch {
    fn call_with_args(&self, arguments: TableFunctionArgs) -> Result<Arc<dyn TableProvider>> {
        let [table, scale] = arguments.exprs() else { return plan_err!("{USAGE}") };
        let scale =
            scale.as_literal().and_then(|scale| scale.cast_to(&datafusion::arrow::datatypes::DataType::Float64).ok());
        let Some(ScalarValue::Float64(Some(scale @ 0.001..=10_000.0))) = scale else { return plan_err!("{USAGE}") };
        let table = table.as_literal().and_then(ScalarValue::try_as_str).flatten().unwrap_or_default();
        let generate: Generate = match table {
            "lineitem" => |scale, part, parts| Box::new(LineItemArrow::new(LineItemGenerator::new(scale, part, parts))),
            "orders" => |scale, part, parts| Box::new(OrderArrow::new(OrderGenerator::new(scale, part, parts))),
            "customer" => |scale, part, parts| Box::new(CustomerArrow::new(CustomerGenerator::new(scale, part, parts))),
            "part" => |scale, part, parts| Box::new(PartArrow::new(PartGenerator::new(scale, part, parts))),
            "partsupp" => |scale, part, parts| Box::new(PartSuppArrow::new(PartSuppGenerator::new(scale, part, parts))),
            "supplier" => |scale, part, parts| Box::new(SupplierArrow::new(SupplierGenerator::new(scale, part, parts))),
            "nation" => |scale, part, parts| Box::new(NationArrow::new(NationGenerator::new(scale, part, parts))),
            "region" => |scale, part, parts| Box::new(RegionArrow::new(RegionGenerator::new(scale, part, parts))),
            _ => return plan_err!("{USAGE}"),
        };
        let count = if matches!(table, "nation" | "region") {
            1
        } else {
            arguments.session().config().target_partitions() as i32
        };
        let schema = generate(scale, 1, 1).schema();
        let parts = (1..=count)
            .map(|number| Arc::new(Part { generate, schema: Arc::clone(&schema), scale, number, count }) as _);
        Ok(Arc::new(StreamingTable::try_new(Arc::clone(&schema), parts.collect())?))
    }
}
