//! Our operators as bytes.

use std::sync::Arc;

use datafusion::common::tree_node::{TreeNode, TreeNodeRecursion};
use datafusion::common::{DataFusionError, Result, not_impl_err};
use datafusion::execution::TaskContext;
use datafusion::physical_expr::scalar_subquery::ScalarSubqueryExpr;
use datafusion_proto::bytes::physical_plan_to_bytes_with_extension_codec;
use datafusion_proto::physical_plan::{PhysicalExtensionCodec, PhysicalProtoConverterExtension};
use datafusion_proto::protobuf::PhysicalPlanNode;
use prost::Message;
use prost::bytes::Bytes;

use super::request::Request;
use super::scan::BwdWorkersExec;
use super::share::BwdShareExec;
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

/// `None` where a worker could not decode or run `plan`.
pub(super) fn encoded(plan: &Plan) -> Option<Bytes> {
    // A subquery's value exists only in the process that computes it.
    let has_subquery = plan.exists(|node| {
        let visit = node.apply_expressions(&mut |expr| {
            let found = expr.exists(|part| Ok(part.is::<ScalarSubqueryExpr>()))?;
            Ok(if found { TreeNodeRecursion::Stop } else { TreeNodeRecursion::Continue })
        });
        Ok(visit? == TreeNodeRecursion::Stop || node.name() == "ScalarSubqueryExec")
    });
    if has_subquery.ok()? {
        return None;
    }
    // Decoding has a limit on depth that encoding does not.
    let bytes = physical_plan_to_bytes_with_extension_codec(Arc::clone(plan), &Codec).ok()?;
    PhysicalPlanNode::decode(&bytes[..]).is_ok().then_some(bytes)
}
