//! Our operators as bytes.

use std::sync::Arc;

use bytes::Bytes;
use datafusion::common::tree_node::{TreeNode, TreeNodeRecursion};
use datafusion::common::{DataFusionError, Result, ScalarValue, not_impl_err};
use datafusion::execution::TaskContext;
use datafusion::logical_expr::Expr;
use datafusion::physical_expr::PhysicalExpr;
use datafusion::physical_expr::expressions::Literal;
use datafusion::physical_expr::scalar_subquery::ScalarSubqueryExpr;
use datafusion::physical_plan::aggregates::AggregateExec;
use datafusion_proto::bytes::{Serializeable, physical_plan_to_bytes_with_extension_codec};
use datafusion_proto::physical_plan::{PhysicalExtensionCodec, PhysicalProtoConverterExtension};
use datafusion_proto::protobuf::PhysicalPlanNode;
use prost::Message;

use super::request::Request;
use super::scan::BwdWorkersExec;
use super::share_exec::BwdShareExec;
use crate::plan::Plan;

#[derive(Debug)]
pub(super) struct Codec;

impl PhysicalExtensionCodec for Codec {
    fn try_decode(
        &self,
        bytes: &[u8],
        _: &[Plan],
        _: &TaskContext,
        _: &dyn PhysicalProtoConverterExtension,
    ) -> Result<Plan> {
        let request = Request::decode(bytes).map_err(|error| DataFusionError::External(error.into()))?;
        Ok(Arc::new(BwdShareExec::new(request)?))
    }

    fn try_encode(&self, plan: Plan, bytes: &mut Vec<u8>, _: &dyn PhysicalProtoConverterExtension) -> Result<()> {
        match plan.downcast_ref::<BwdShareExec>() {
            Some(share) => bytes.extend(share.request.encode_to_vec()),
            // It is only tried here; its shares are what is sent.
            None if plan.is::<BwdWorkersExec>() => {}
            None => return not_impl_err!("{} cannot be sent to a worker", plan.name()),
        }
        Ok(())
    }
}

/// The operators that protobuf carries whole. It drops parts of windows, for one.
const PORTABLE: [&str; 19] = [
    "AggregateExec",
    "BwdWorkersExec",
    "CoalescePartitionsExec",
    "CooperativeExec",
    "CrossJoinExec",
    "DataSinkExec",
    "EmptyExec",
    "FilterExec",
    "GlobalLimitExec",
    "HashJoinExec",
    "InterleaveExec",
    "LocalLimitExec",
    "NestedLoopJoinExec",
    "ProjectionExec",
    "RepartitionExec",
    "SortExec",
    "SortExec(TopK)",
    "SortPreservingMergeExec",
    "UnionExec",
];

/// Protobuf widens a `Float16`.
fn is_altered(value: &ScalarValue) -> bool {
    matches!(value, ScalarValue::Float16(_))
}

/// Whether a worker would decode the same filter.
pub(super) fn is_portable(filter: &Expr) -> bool {
    filter.to_bytes().is_ok()
        && filter.exists(|part| Ok(part.as_literal().is_some_and(is_altered))).is_ok_and(|found| !found)
}

fn must_stay(node: &Plan) -> Result<bool> {
    // A subquery's value exists only in the process that computes it.
    let is_local = |part: &Arc<dyn PhysicalExpr>| {
        Ok(part.is::<ScalarSubqueryExpr>()
            || part.downcast_ref::<Literal>().map(Literal::value).is_some_and(is_altered))
    };
    let visit = node.apply_expressions(&mut |expr| {
        Ok(if expr.exists(is_local)? { TreeNodeRecursion::Stop } else { TreeNodeRecursion::Continue })
    })?;
    // Protobuf loses grouping sets that are all empty.
    let groups = node.downcast_ref::<AggregateExec>().map(AggregateExec::group_expr);
    Ok(visit == TreeNodeRecursion::Stop
        || !PORTABLE.contains(&node.name())
        || groups.is_some_and(|groups| groups.has_grouping_set() && groups.expr().is_empty()))
}

/// `None` where a worker would not decode the same plan.
pub(super) fn encoded(plan: &Plan) -> Option<Bytes> {
    if plan.exists(must_stay).ok()? {
        return None;
    }
    // Decoding has a limit on depth that encoding does not.
    let bytes = physical_plan_to_bytes_with_extension_codec(Arc::clone(plan), &Codec).ok()?;
    PhysicalPlanNode::decode(&bytes[..]).is_ok().then_some(bytes)
}
