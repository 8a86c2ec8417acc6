//! Copies of segments' approximations in a device's memory.

use std::sync::Arc;

use futures::executor::block_on;
use futures::future::try_join_all;
use rayon::prelude::*;

use super::memory::Allocation;
use super::{Device, DeviceError, Kind, Result};
use crate::column::{Column, Line, Planes, Segment};
use crate::cpu;
use crate::program::Approximation;

/// Kernels address a slab by 32-bit word offsets.
const MAX_SLAB_BYTES: u64 = 15 << 30;
/// Columns start on the 128-byte lines that GPUs fetch.
const ALIGNMENT_WORDS: usize = 32;

#[derive(Clone)]
pub(crate) struct ReplicaColumn {
    pub approximation: Approximation,
    /// The bits that placement granted; a sketch may use fewer.
    pub granted: u32,
    pub(super) planes_at: u32,
    pub(super) validity_at: Option<u32>,
    pub bytes: u64,
}

/// One segment on one device. Many replicas share a slab, so that one launch covers them.
pub(crate) struct Replica {
    pub device: &'static Device,
    pub columns: Vec<ReplicaColumn>,
    pub(super) slab: Arc<Allocation>,
    /// Words from one plane to the next.
    pub(super) stride: u32,
}

/// What a grant of `bits` comes to for one segment. Any grant brings the NULLs along.
fn granted(column: &Column, bits: u32) -> u32 {
    match column {
        Column::Coded(coded) => bits.min(coded.planes.width().max(1)),
        _ => 0,
    }
}

impl Replica {
    /// Whether this is what [`replicate`] would make of the segment now.
    pub fn has_bits(&self, segment: &Segment, bits: &[u32]) -> bool {
        self.columns
            .iter()
            .zip(&segment.columns)
            .zip(bits)
            .all(|((held, column), &bits)| held.granted == granted(column, bits))
    }
}

/// A replica's columns, with offsets from its own start, and its size in words.
fn lay_out(segment: &Segment, bits: &[u32]) -> (Vec<ReplicaColumn>, usize) {
    let stride = Planes::words_for(segment.rows);
    let mut words = 0;
    let columns = segment.columns.iter().zip(bits).map(|(column, &bits)| {
        let granted = granted(column, bits);
        let (approximation, has_nulls) = match column {
            Column::Coded(coded) => {
                let sample = |count| cpu::sample(coded, segment.rows, count);
                (
                    Approximation::choose(granted, coded.planes.width(), segment.rows, sample),
                    coded.validity.is_some() && granted > 0,
                )
            }
            _ => (Approximation::leading_bits(0, 0), false),
        };
        let (start, planes) = (words, approximation.bits as usize);
        let size = (planes + usize::from(has_nulls)) * stride;
        words += size.next_multiple_of(ALIGNMENT_WORDS);
        let validity_at = has_nulls.then_some((start + planes * stride) as u32);
        ReplicaColumn { approximation, granted, planes_at: start as u32, validity_at, bytes: size as u64 * 4 }
    });
    (columns.collect(), words)
}

/// Uploads the first `bits` of each column of `segments`, and hands each replica to `done` with its
/// segment's position. It blocks, and stops at the first error.
pub(crate) fn replicate(
    device: &'static Device,
    segments: &[Arc<Segment>],
    bits: &[u32],
    mut done: impl FnMut(usize, Replica),
) -> Result<()> {
    if device.info.kind == Kind::IntegratedGpu {
        return segments
            .iter()
            .enumerate()
            .try_for_each(|(index, segment)| in_place(device, segment, bits).map(|replica| done(index, replica)));
    }
    let layouts: Vec<_> = segments.par_iter().map(|segment| lay_out(segment, bits)).collect();
    let max_words = (device.info.max_buffer.min(MAX_SLAB_BYTES) / 4) as usize;
    let mut next = 0;
    while next < segments.len() {
        let ends = layouts[next..].iter().scan(0, |end, (_, words)| {
            *end += words;
            Some(*end)
        });
        let ends: Vec<usize> = ends.take_while(|&end| end <= max_words).collect();
        let words = *ends.last().ok_or_else(too_large)?;
        let slab = Arc::new(block_on(device.submit(move |lane| device.allocate(&lane.runtime.driver, words)))?);
        let members: Vec<_> = (next..).zip(ends).collect();
        for wave in members.chunks(rayon::current_num_threads()) {
            let uploads = wave.par_iter().map(|&(index, end)| {
                let (mut columns, words) = layouts[index].clone();
                for column in &mut columns {
                    column.planes_at += (end - words) as u32;
                    column.validity_at = column.validity_at.map(|at| at + (end - words) as u32);
                }
                let stride = Planes::words_for(segments[index].rows) as u32;
                upload(Arc::clone(&segments[index]), Replica { device, columns, slab: Arc::clone(&slab), stride })
            });
            let replicas = block_on(try_join_all(uploads.collect::<Vec<_>>()))?;
            wave.iter().zip(replicas).for_each(|(&(index, _), replica)| done(index, replica));
        }
        next += members.len();
    }
    Ok(())
}

/// A replica that is the host's own planes.
fn in_place(device: &'static Device, segment: &Segment, bits: &[u32]) -> Result<Replica> {
    if size_of_val(segment.storage.lines()) as u64 > device.info.max_buffer.min(MAX_SLAB_BYTES) {
        return Err(too_large());
    }
    let at = |planes: &Planes| (planes.first_line() * Line::WORDS) as u32;
    let columns = segment.columns.iter().zip(bits).map(|(column, &bits)| {
        let coded = column.as_coded();
        ReplicaColumn {
            approximation: Approximation::leading_bits(bits, coded.map_or(0, |coded| coded.planes.width())),
            granted: granted(column, bits),
            planes_at: coded.map_or(0, |coded| at(&coded.planes)),
            validity_at: coded.and_then(|coded| coded.validity.as_ref()).map(at),
            bytes: 0,
        }
    });
    let storage = Arc::clone(&segment.storage);
    let slab = Arc::new(block_on(device.submit(move |lane| device.share(&lane.runtime.driver, &storage)))?);
    Ok(Replica { device, columns: columns.collect(), slab, stride: Planes::words_for(segment.rows) as u32 })
}

fn too_large() -> DeviceError {
    DeviceError::Declined("a segment exceeds the device's largest buffer".into())
}

/// Computes any sketches now, and returns the upload. Only the device keeps a sketch's planes.
fn upload(segment: Arc<Segment>, replica: Replica) -> impl Future<Output = Result<Replica>> + Send {
    let sketch = |(index, column): (usize, &ReplicaColumn)| {
        column
            .approximation
            .sketch
            .as_ref()
            .map(|_| cpu::sketch_planes(&segment.coded(index).planes, segment.rows, &column.approximation))
    };
    let sketches: Vec<_> = replica.columns.iter().enumerate().map(sketch).collect();
    replica.device.submit(move |lane| {
        let write = |at: u32, lines| lane.queue.write(&replica.slab.buffer, at as usize, bytemuck::cast_slice(lines));
        for (index, column) in replica.columns.iter().enumerate().filter(|(_, column)| column.bytes > 0) {
            let coded = segment.coded(index);
            write(
                column.planes_at,
                sketches[index].as_ref().unwrap_or(&coded.planes).slice(0..column.approximation.bits),
            )?;
            if let (Some(at), Some(validity)) = (column.validity_at, &coded.validity) {
                write(at, validity.plane(0))?;
            }
        }
        Ok(replica)
    })
}
