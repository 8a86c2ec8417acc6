//! An object store that notices when a file has been replaced since it was listed.

use std::fmt::{Display, Formatter};
use std::ops::Range;
use std::sync::Arc;

use async_trait::async_trait;
use bytes::Bytes;
use datafusion::object_store::path::Path;
use datafusion::object_store::{
    CopyOptions, Error, GetOptions, GetRange, GetResult, GetResultPayload, ListResult, MultipartUpload, ObjectMeta,
    ObjectStore, ObjectStoreExt, PutMultipartOptions, PutOptions, PutPayload, PutResult, Result,
};
use futures::stream::BoxStream;

#[derive(Debug)]
pub(super) struct CheckedStore {
    pub store: Arc<dyn ObjectStore>,
    /// If given, reading a range fails once the file has another.
    pub version: Option<ObjectMeta>,
}

impl CheckedStore {
    /// Called after each read, whether or not it failed.
    async fn check_version(&self, path: &Path) -> Result<()> {
        let Some(version) = &self.version else { return Ok(()) };
        if self.store.head(path).await.is_ok_and(|now| same_version(&now, version)) {
            return Ok(());
        }
        let cause = format!("{path} changed while the query was reading it; run the query again");
        Err(Error::Generic { store: "file", source: cause.into() })
    }
}

/// Stores report modification times less exactly for one object than in a listing, so a tag counts first.
fn same_version(a: &ObjectMeta, b: &ObjectMeta) -> bool {
    let tag = |meta: &ObjectMeta| meta.e_tag.as_deref().map(|tag| tag.trim_matches('"').to_owned());
    a.size == b.size
        && tag(a).zip(tag(b)).map_or(a.last_modified.timestamp() == b.last_modified.timestamp(), |(a, b)| a == b)
}

/// A store cuts a range short where a smaller file has taken the listed one's place, and the Parquet reader then panics.
fn check_length(path: &Path, wanted: &Range<u64>, bytes: u64) -> Result<()> {
    if wanted.start + bytes == wanted.end {
        return Ok(());
    }
    Err(Error::Precondition { path: path.to_string(), source: "it is shorter than when it was listed".into() })
}

impl Display for CheckedStore {
    fn fmt(&self, f: &mut Formatter) -> std::fmt::Result {
        Display::fmt(&self.store, f)
    }
}

#[async_trait]
impl ObjectStore for CheckedStore {
    async fn get_opts(&self, path: &Path, options: GetOptions) -> Result<GetResult> {
        let Some(GetRange::Bounded(wanted)) = options.range.clone() else {
            return self.store.get_opts(path, options).await;
        };
        // A local file is read only when its bytes are asked for, which must come before the check.
        let read = async {
            let found = self.store.get_opts(path, options).await?;
            Result::<_>::Ok((found.meta.clone(), found.attributes.clone(), found.bytes().await?))
        };
        let found = read.await;
        self.check_version(path).await?;
        let (meta, attributes, bytes) = found?;
        check_length(path, &wanted, bytes.len() as u64)?;
        let payload = GetResultPayload::Stream(Box::pin(futures::stream::iter([Ok(bytes)])));
        Ok(GetResult { payload, meta, range: wanted, attributes })
    }

    async fn get_ranges(&self, path: &Path, ranges: &[Range<u64>]) -> Result<Vec<Bytes>> {
        let found = self.store.get_ranges(path, ranges).await;
        self.check_version(path).await?;
        let found = found?;
        ranges.iter().zip(&found).try_for_each(|(wanted, bytes)| check_length(path, wanted, bytes.len() as u64))?;
        Ok(found)
    }

    async fn put_opts(&self, path: &Path, payload: PutPayload, options: PutOptions) -> Result<PutResult> {
        self.store.put_opts(path, payload, options).await
    }

    async fn put_multipart_opts(&self, path: &Path, options: PutMultipartOptions) -> Result<Box<dyn MultipartUpload>> {
        self.store.put_multipart_opts(path, options).await
    }

    fn delete_stream(&self, paths: BoxStream<'static, Result<Path>>) -> BoxStream<'static, Result<Path>> {
        self.store.delete_stream(paths)
    }

    fn list(&self, prefix: Option<&Path>) -> BoxStream<'static, Result<ObjectMeta>> {
        self.store.list(prefix)
    }

    async fn list_with_delimiter(&self, prefix: Option<&Path>) -> Result<ListResult> {
        self.store.list_with_delimiter(prefix).await
    }

    async fn copy_opts(&self, from: &Path, to: &Path, options: CopyOptions) -> Result<()> {
        self.store.copy_opts(from, to, options).await
    }
}

#[cfg(test)]
mod tests {
    use datafusion::object_store::memory::InMemory;

    use super::*;

    #[tokio::test]
    async fn a_range_past_the_end_is_an_error() {
        let (store, path) = (CheckedStore { store: Arc::new(InMemory::new()), version: None }, Path::from("file"));
        store.put(&path, "abcdef".into()).await.unwrap();
        assert_eq!(store.get_range(&path, 2..6).await.unwrap(), "cdef");
        assert!(store.get_range(&path, 2..7).await.is_err() && store.get_ranges(&path, &[0..1, 2..7]).await.is_err());
    }
}
