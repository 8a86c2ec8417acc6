//! Work that happens when a plan is executed, and so never under EXPLAIN.

use std::fmt::Formatter;
use std::sync::Arc;

use async_trait::async_trait;
use datafusion::arrow::array::{RecordBatch, UInt64Array};
use datafusion::arrow::datatypes::{DataType, Field, Schema, SchemaRef};
use datafusion::catalog::{Session, TableProvider};
use datafusion::common::{Result, exec_datafusion_err, project_schema};
use datafusion::execution::{SendableRecordBatchStream, SessionState, TaskContext};
use datafusion::logical_expr::{Expr, TableType};
use datafusion::physical_plan::stream::RecordBatchStreamAdapter;
use datafusion::physical_plan::{DisplayAs, DisplayFormatType, ExecutionPlan, PlanProperties};
use futures::future::BoxFuture;
use futures::{FutureExt, stream};

use super::explain::Facts;
use super::operator::{debug_by_name, leaf_methods, properties};

/// What INSERT, UPDATE and DELETE return.
pub(crate) fn count_schema() -> SchemaRef {
    Arc::new(Schema::new(vec![Field::new("count", DataType::UInt64, false)]))
}

pub(crate) fn count_batch(rows: usize) -> Result<RecordBatch> {
    Ok(RecordBatch::try_new(count_schema(), vec![Arc::new(UInt64Array::from(vec![rows as u64]))])?)
}

type Action = dyn Fn(Arc<SessionState>) -> BoxFuture<'static, Result<RecordBatch>> + Send + Sync;

/// An action that returns one batch. As a table, it acts whenever it is read.
#[derive(Clone)]
pub(crate) struct Command {
    name: &'static str,
    schema: SchemaRef,
    action: Arc<Action>,
}

debug_by_name!(Command);

impl Command {
    pub fn new<F>(
        name: &'static str,
        schema: SchemaRef,
        action: impl Fn(Arc<SessionState>) -> F + Send + Sync + 'static,
    ) -> Self
    where
        F: Future<Output = Result<RecordBatch>> + Send + 'static,
    {
        Self { name, schema, action: Arc::new(move |state| action(state).boxed()) }
    }

    pub fn plan(&self, session: &dyn Session, projection: Option<&Vec<usize>>) -> Result<Arc<dyn ExecutionPlan>> {
        let state = session
            .as_any()
            .downcast_ref::<SessionState>()
            .ok_or_else(|| exec_datafusion_err!("{} needs DataFusion's own SessionState", self.name))?;
        let properties = properties(project_schema(&self.schema, projection)?, 1);
        Ok(Arc::new(BwdCommandExec {
            command: self.clone(),
            state: Arc::new(state.clone()),
            projection: projection.cloned(),
            properties,
        }))
    }
}

#[async_trait]
impl TableProvider for Command {
    fn schema(&self) -> SchemaRef {
        Arc::clone(&self.schema)
    }

    fn table_type(&self) -> TableType {
        TableType::Temporary
    }

    async fn scan(
        &self,
        session: &dyn Session,
        projection: Option<&Vec<usize>>,
        _: &[Expr],
        _: Option<usize>,
    ) -> Result<Arc<dyn ExecutionPlan>> {
        self.plan(session, projection)
    }
}

struct BwdCommandExec {
    command: Command,
    state: Arc<SessionState>,
    projection: Option<Vec<usize>>,
    properties: Arc<PlanProperties>,
}

debug_by_name!(BwdCommandExec);

impl DisplayAs for BwdCommandExec {
    fn fmt_as(&self, format: DisplayFormatType, f: &mut Formatter) -> std::fmt::Result {
        let mut facts = Facts::default();
        facts.add("command", self.command.name);
        facts.write(self.name(), format, f)
    }
}

impl ExecutionPlan for BwdCommandExec {
    leaf_methods!(no expressions);

    fn name(&self) -> &str {
        "BwdCommandExec"
    }

    fn execute(&self, _: usize, _: Arc<TaskContext>) -> Result<SendableRecordBatchStream> {
        let (action, projection) = ((self.command.action)(Arc::clone(&self.state)), self.projection.clone());
        let batch = async move {
            let batch = action.await?;
            Ok(projection.map(|projection| batch.project(&projection)).transpose()?.unwrap_or(batch))
        };
        Ok(Box::pin(RecordBatchStreamAdapter::new(self.schema(), stream::once(batch))))
    }
}
