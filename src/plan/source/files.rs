//! A table that follows its files.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;

use datafusion::arrow::array::AsArray;
use datafusion::arrow::compute::cast;
use datafusion::arrow::datatypes::DataType;
use datafusion::catalog::{Session, TableProvider};
use datafusion::common::{Result, exec_err, plan_err};
use datafusion::datasource::listing::PartitionedFile;
use datafusion::execution::TaskContext;
use datafusion::object_store::ObjectMeta;
use datafusion::object_store::path::Path;
use futures::TryStreamExt;
use parking_lot::Mutex;

use super::{FileReader, Listing, Tracker};
use crate::column::Layout;
use crate::plan::split::{Bits, Choice};
use crate::table::{Format, Loader, Origin, Snapshot, StoredSegment, spawned};

/// Times that files are read again because they changed while they were being read.
const MAX_ATTEMPTS: usize = 4;
/// Rows that show whether a string column is free text, and the fewest that can.
const SAMPLE_ROWS: usize = 1 << 17;
const MIN_SAMPLE_ROWS: usize = 1000;

/// The files that a snapshot was made of, by path.
pub(in crate::plan) type Versions = Vec<ObjectMeta>;

pub(in crate::plan) struct Files {
    pub listing: Listing,
    pub reader: FileReader,
    /// What the table's current snapshot holds.
    pub loaded: Mutex<Arc<Versions>>,
}

fn versions(files: &[PartitionedFile]) -> impl Iterator<Item = &ObjectMeta> {
    files.iter().map(|file| &file.object_meta)
}

impl Files {
    /// Also returns the table's rows, if known.
    pub async fn open(listing: Listing, session: &dyn Session) -> Result<(Self, Option<usize>)> {
        let (schema, mut names) = (listing.table.schema(), HashSet::new());
        if let Some(name) = schema.fields().iter().map(|field| field.name()).find(|name| !names.insert(*name)) {
            return plan_err!(
                "it has two columns named {name}. If that is both in its files and in their folders' names, \
                 SET datafusion.execution.listing_table_factory_infer_partitions = false and create it again"
            );
        }
        let first_file = listing.files(session).await?.into_iter().next();
        let (reader, rows) = FileReader::new(&listing, first_file, session).await?;
        Ok((Self { listing, reader, loaded: Mutex::default() }, rows))
    }

    pub async fn have_changed(&self, session: &dyn Session) -> Result<bool> {
        let files = self.listing.files(session).await?;
        Ok(!versions(&files).eq(self.loaded.lock().iter()))
    }

    /// Which columns to load. Parquet can hand out single rows, so it keeps those that gain nothing from codes.
    pub async fn columns_to_load(&self, choices: &[Choice], session: &dyn Session) -> Result<Vec<bool>> {
        let layouts: Vec<_> =
            self.listing.table.schema().fields().iter().map(|field| Layout::of(field.data_type())).collect();
        let in_file = layouts.len() - self.listing.table.options().table_partition_cols.len();
        let fetchable = |column: usize| self.reader.is_parquet && column < in_file;
        let mut loaded: Vec<_> = (0..layouts.len())
            .map(|column| !fetchable(column) || (layouts[column].is_some() && choices[column].bits != Bits::Off))
            .collect();
        let strings: Vec<_> = (0..in_file)
            .filter(|&column| {
                fetchable(column) && loaded[column] && !choices[column].named && layouts[column] == Some(Layout::Text)
            })
            .collect();
        if strings.is_empty() {
            return Ok(loaded);
        }
        let (context, mut sample, mut rows) = (session.task_ctx(), vec![Vec::new(); strings.len()], 0);
        let mut files = self.listing.files(session).await?.into_iter().take(64);
        while let Some(file) = files.next().filter(|_| rows < SAMPLE_ROWS) {
            let mut batches = self.reader.read(file, &strings, &context)?;
            while let Some(batch) = batches.try_next().await?.filter(|_| rows < SAMPLE_ROWS) {
                rows += batch.num_rows();
                for (arrays, array) in sample.iter_mut().zip(batch.columns()) {
                    arrays.push(cast(array, &DataType::Utf8View)?);
                }
            }
        }
        for (&column, arrays) in strings.iter().zip(&sample).filter(|_| rows >= MIN_SAMPLE_ROWS) {
            let mut distinct = datafusion::common::HashSet::new();
            loaded[column] = arrays
                .iter()
                .flat_map(|array| array.as_string_view().iter())
                .all(|string| !distinct.insert(string) || distinct.len() <= rows / 2);
        }
        Ok(loaded)
    }

    /// Reads all files anew. `off` and `loaded` are as in [`Format`].
    pub async fn load_all(
        &self,
        off: Vec<bool>,
        loaded: Vec<bool>,
        session: &dyn Session,
        rows: Option<usize>,
    ) -> Result<(Snapshot, Versions)> {
        let empty = Snapshot::new(
            Format::new(self.listing.table.schema(), off, loaded, Some(&session.runtime_env().memory_pool)),
            Vec::new(),
        );
        self.refresh(&empty, &Versions::new(), session, Tracker::new(session.config(), rows)).await
    }

    /// The snapshot of the files as they are now. Of `previous`, which holds `held`, it keeps what has not changed.
    pub async fn refresh(
        &self,
        previous: &Snapshot,
        held: &Versions,
        session: &dyn Session,
        tracker: Tracker,
    ) -> Result<(Snapshot, Versions)> {
        let (format, tracker) = (&previous.format, Arc::new(tracker));
        let (mut segments, mut held) = (previous.segments.clone(), held.clone());
        let mut files = self.listing.files(session).await?;
        for _ in 0..MAX_ATTEMPTS {
            let known: HashMap<&Path, &ObjectMeta> = held.iter().map(|version| (&version.location, version)).collect();
            let (kept, added): (Vec<_>, Vec<_>) =
                files.iter().cloned().partition(|file| known.get(file.path()) == Some(&&file.object_meta));
            // DataFusion would trust a cached footer wherever size and time are the same.
            added
                .iter()
                .for_each(|file| _ = session.runtime_env().cache_manager.get_file_metadata_cache().remove(file.path()));
            let loaded = self.load(format, added, session, &tracker).await;
            let now = self.listing.files(session).await?;
            let still_there: HashMap<&Path, &ObjectMeta> =
                versions(&now).map(|version| (&version.location, version)).collect();
            let settled = versions(&files).all(|version| still_there.get(&version.location) == Some(&version));
            if loaded.is_ok() || settled {
                segments =
                    without_other_files(format, segments, &kept.iter().map(PartitionedFile::path).collect()).await?;
                segments.extend(loaded?);
                held = versions(&files).cloned().collect();
            }
            if settled {
                return Ok((Snapshot::merge(format, segments).await?, held));
            }
            files = now;
        }
        exec_err!("the table's files keep changing while they are read")
    }

    async fn load(
        &self,
        format: &Arc<Format>,
        files: Vec<PartitionedFile>,
        session: &dyn Session,
        tracker: &Arc<Tracker>,
    ) -> Result<Vec<Arc<StoredSegment>>> {
        let (shares, context) = (self.reader.shares(files, session)?, session.task_ctx());
        let peers = shares.len();
        let tasks = shares.into_iter().map(|share| {
            spawned(load_share(
                self.reader.clone(),
                Loader::new(format, peers),
                share,
                Arc::clone(format),
                Arc::clone(&context),
                Arc::clone(tracker),
            ))
        });
        let mut segments: Vec<_> = futures::future::try_join_all(tasks).await?.into_iter().flatten().collect();

        // Only now is it known at which row each byte range of a file begins, and how many rows the file has.
        let mut rows = HashMap::<Path, usize>::new();
        for origin in segments.iter_mut().flat_map(|segment| &mut segment.origins) {
            let before = rows.entry(origin.file.path().clone()).or_default();
            (origin.first_row, *before) = (*before, *before + origin.rows);
        }
        let mut whole = HashMap::new();
        for origin in segments.iter_mut().flat_map(|segment| &mut segment.origins) {
            let file = || Arc::new(PartitionedFile { range: None, ..(*origin.file).clone() });
            origin.file_rows = rows[origin.file.path()];
            origin.file = Arc::clone(whole.entry(origin.file.path().clone()).or_insert_with(file));
        }
        Ok(segments.into_iter().map(Arc::new).collect())
    }
}

async fn load_share(
    reader: FileReader,
    mut loader: Loader,
    files: Vec<PartitionedFile>,
    format: Arc<Format>,
    context: Arc<TaskContext>,
    tracker: Arc<Tracker>,
) -> Result<Vec<StoredSegment>> {
    let columns = format.loaded_columns();
    for file in files {
        let mut described = file.clone();
        if format.loaded.contains(&false)
            && let Some(footer) = reader.footer(&file, &context).await
        {
            described = described.with_extension(footer);
        }
        let mut origin = Origin { file: Arc::new(described), first_row: 0, rows: 0, file_rows: 0 };
        let mut batches = reader.read(file, &columns, &context)?;
        while let Some(batch) = batches.try_next().await? {
            let rows = batch.num_rows();
            loader.push(batch, Some(&origin)).await?;
            origin.first_row += rows;
            tracker.add(rows);
        }
    }
    loader.finish_unshared().await
}

/// Drops the rows of all files but `kept`. A segment that loses some of its rows is rebuilt from its own planes.
async fn without_other_files(
    format: &Arc<Format>,
    segments: Vec<Arc<StoredSegment>>,
    kept: &HashSet<&Path>,
) -> Result<Vec<Arc<StoredSegment>>> {
    let keep = |origin: &Origin| kept.contains(origin.file.path());
    let mut remaining = Vec::with_capacity(segments.len());
    for segment in segments {
        if segment.origins.iter().all(keep) {
            remaining.push(segment);
        } else {
            let mut loader = Loader::new(format, 1);
            loader.push_segment(format, &segment, keep).await?;
            remaining.extend(loader.finish().await?);
        }
    }
    Ok(remaining)
}
