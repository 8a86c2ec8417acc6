//! Built programs on disk.
//!
//! An entry is a checksum and a binary, and appears by an atomic rename. Whatever goes wrong here
//! only costs a build.

use std::io::Write;
use std::path::{Path, PathBuf};

/// Past this, the older half of the entries is removed.
const MAX_ENTRIES: usize = 1000;
const EXTENSION: &str = "program";

pub(super) struct Entry(PathBuf);

impl Entry {
    /// The entry for all that a binary depends on. `None` where the user has no cache folder.
    pub fn new(key: &[&str]) -> Option<Self> {
        let folder = std::env::var_os("BWD_CACHE_DIR")
            .map(PathBuf::from)
            .or_else(|| Some(dirs::cache_dir()?.join("datafusion-bwd")))?;
        Some(Self(folder.join(blake3::hash(key.join("\0").as_bytes()).to_hex().as_str()).with_extension(EXTENSION)))
    }

    pub fn read(&self) -> Option<Vec<u8>> {
        let content = std::fs::read(&self.0).ok()?;
        let (checksum, binary) = content.split_first_chunk::<{ blake3::OUT_LEN }>()?;
        (blake3::hash(binary) == *checksum).then(|| binary.to_vec())
    }

    pub fn write(&self, binary: &[u8]) {
        if let Err(error) = self.try_write(binary) {
            log::debug!("cannot write {}: {error}", self.0.display());
        }
    }

    fn try_write(&self, binary: &[u8]) -> std::io::Result<()> {
        let folder = self.0.parent().unwrap_or(Path::new("."));
        std::fs::create_dir_all(folder)?;
        let mut file = tempfile::NamedTempFile::new_in(folder)?;
        file.write_all(blake3::hash(binary).as_bytes())?;
        file.write_all(binary)?;
        file.persist(&self.0)?;

        let paths = std::fs::read_dir(folder)?.flatten().map(|entry| entry.path());
        let mut entries: Vec<_> =
            paths.filter(|path| path.extension().is_some_and(|extension| extension == EXTENSION)).collect();
        if entries.len() > MAX_ENTRIES {
            entries.sort_by_cached_key(|path| path.metadata().and_then(|metadata| metadata.modified()).ok());
            entries[..MAX_ENTRIES / 2].iter().try_for_each(std::fs::remove_file)?;
        }
        Ok(())
    }
}
