//! An object store that never returns fewer bytes than were asked for.

use std::fmt::{Display, Formatter};
use std::ops::Range;
use std::sync::Arc;

use async_trait::async_trait;
use bytes::Bytes;
use datafusion::object_store::path::Path;
use datafusion::object_store::{
    CopyOptions, Error, GetOptions, GetRange, GetResult, ListResult, MultipartUpload, ObjectMeta, ObjectStore,
    PutMultipartOptions, PutOptions, PutPayload, PutResult, Result,
};
use futures::stream::BoxStream;

/// A store cuts a range short where a smaller file has taken the listed one's place, and the Parquet reader then panics.
#[derive(Debug)]
pub(super) struct ExactRanges(pub Arc<dyn ObjectStore>);

fn check(path: &Path, wanted: &Range<u64>, bytes: u64) -> Result<()> {
    if wanted.start + bytes == wanted.end {
        return Ok(());
    }
    Err(Error::Precondition { path: path.to_string(), source: "it is shorter than when it was listed".into() })
}

impl Display for ExactRanges {
    fn fmt(&self, f: &mut Formatter) -> std::fmt::Result {
        Display::fmt(&self.0, f)
    }
}

#[async_trait]
impl ObjectStore for ExactRanges {
    async fn get_opts(&self, path: &Path, options: GetOptions) -> Result<GetResult> {
        let (wanted, found) = (options.range.clone(), self.0.get_opts(path, options).await?);
        if let Some(GetRange::Bounded(wanted)) = wanted {
            check(path, &wanted, found.range.end - found.range.start)?;
        }
        Ok(found)
    }

    async fn get_ranges(&self, path: &Path, ranges: &[Range<u64>]) -> Result<Vec<Bytes>> {
        let found = self.0.get_ranges(path, ranges).await?;
        ranges.iter().zip(&found).try_for_each(|(wanted, bytes)| check(path, wanted, bytes.len() as u64))?;
        Ok(found)
    }

    async fn put_opts(&self, path: &Path, payload: PutPayload, options: PutOptions) -> Result<PutResult> {
        self.0.put_opts(path, payload, options).await
    }

    async fn put_multipart_opts(&self, path: &Path, options: PutMultipartOptions) -> Result<Box<dyn MultipartUpload>> {
        self.0.put_multipart_opts(path, options).await
    }

    fn delete_stream(&self, paths: BoxStream<'static, Result<Path>>) -> BoxStream<'static, Result<Path>> {
        self.0.delete_stream(paths)
    }

    fn list(&self, prefix: Option<&Path>) -> BoxStream<'static, Result<ObjectMeta>> {
        self.0.list(prefix)
    }

    async fn list_with_delimiter(&self, prefix: Option<&Path>) -> Result<ListResult> {
        self.0.list_with_delimiter(prefix).await
    }

    async fn copy_opts(&self, from: &Path, to: &Path, options: CopyOptions) -> Result<()> {
        self.0.copy_opts(from, to, options).await
    }
}

#[cfg(test)]
mod tests {
    use datafusion::object_store::ObjectStoreExt;
    use datafusion::object_store::memory::InMemory;

    use super::*;

    #[tokio::test]
    async fn a_range_past_the_end_is_an_error() {
        let (store, path) = (ExactRanges(Arc::new(InMemory::new())), Path::from("file"));
        store.put(&path, "abcdef".into()).await.unwrap();
        assert_eq!(store.get_range(&path, 2..6).await.unwrap(), "cdef");
        assert!(store.get_range(&path, 2..7).await.is_err() && store.get_ranges(&path, &[0..1, 2..7]).await.is_err());
    }
}
