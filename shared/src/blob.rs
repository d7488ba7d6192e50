//! Contents, addressed by their BLAKE3 hash, and the forms in which they travel.

use std::fmt;
use std::io::{self, Read};

use serde::{Deserialize, Deserializer, Serialize, Serializer};

/// Blobs up to this size ride inside the desired state.
pub const MAX_INLINE: u64 = 16 << 10;
/// The most that rides inside one desired state; the rest is fetched.
pub const MAX_INLINE_TOTAL: u64 = 512 << 10;
/// The most content in one [`crate::wire::Message::Chunk`] or [`crate::wire::Message::PackedChunk`].
pub const CHUNK: usize = 256 << 10;
/// The largest file or agent binary.
pub const MAX_BLOB: u64 = 16 << 30;
/// Deltas are made only between binaries up to this size, because both ends hold them in memory.
pub const MAX_DELTA_INPUT: u64 = 32 << 20;

/// 32 bytes: hex in JSON, raw on the wire.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
pub struct Hash(#[cfg_attr(feature = "schema", schemars(with = "String"))] pub [u8; 32]);

impl Hash {
    pub fn of(bytes: &[u8]) -> Self {
        blake3::hash(bytes).into()
    }
}

impl From<blake3::Hash> for Hash {
    fn from(hash: blake3::Hash) -> Self {
        Self(hash.into())
    }
}

impl std::str::FromStr for Hash {
    type Err = blake3::HexError;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        blake3::Hash::from_hex(text).map(Self::from)
    }
}

impl fmt::Display for Hash {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(&blake3::Hash::from(self.0).to_hex())
    }
}

impl fmt::Debug for Hash {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{self:.12}")
    }
}

impl Serialize for Hash {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        if serializer.is_human_readable() { serializer.collect_str(self) } else { self.0.serialize(serializer) }
    }
}

impl<'de> Deserialize<'de> for Hash {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        if deserializer.is_human_readable() {
            String::deserialize(deserializer)?.parse().map_err(serde::de::Error::custom)
        } else {
            <[u8; 32]>::deserialize(deserializer).map(Self)
        }
    }
}

/// A reference to content.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
pub struct Blob {
    pub hash: Hash,
    pub size: u64,
}

impl Blob {
    pub fn of(bytes: &[u8]) -> Self {
        Self { hash: Hash::of(bytes), size: bytes.len() as u64 }
    }

    /// Hashes a stream in constant memory.
    pub fn of_reader(reader: impl Read) -> io::Result<Self> {
        let mut hasher = blake3::Hasher::new();
        hasher.update_reader(reader)?;
        Ok(Self { hash: hasher.finalize().into(), size: hasher.count() })
    }
}

/// Compresses one chunk on its own, so that a transfer can resume at any offset. `None` if that saves nothing.
pub fn pack(chunk: &[u8]) -> Option<Vec<u8>> {
    zstd::bulk::compress(chunk, 3).ok().filter(|packed| packed.len() < chunk.len())
}

/// Reverses [`pack`], and refuses to produce more than [`CHUNK`] bytes.
pub fn unpack(packed: &[u8]) -> io::Result<Vec<u8>> {
    zstd::bulk::decompress(packed, CHUNK)
}

fn zstd_error(code: usize) -> io::Error {
    io::Error::other(zstd::zstd_safe::get_error_name(code))
}

/// The delta that turns `base` into `target`. It takes seconds for a binary, and is the same each time.
pub fn make_delta(base: &[u8], target: &[u8]) -> io::Result<Vec<u8>> {
    use zstd::zstd_safe::{CCtx, CParameter, compress_bound};

    // Only small binaries are worth the slow levels.
    let level = if target.len() <= 8 << 20 { 19 } else { 3 };
    let window = (base.len() + target.len()).next_power_of_two().ilog2().max(10);
    let mut context = CCtx::create();
    for parameter in [
        CParameter::CompressionLevel(level),
        CParameter::WindowLog(window),
        CParameter::EnableLongDistanceMatching(true),
    ] {
        context.set_parameter(parameter).map_err(zstd_error)?;
    }
    context.ref_prefix(base).map_err(zstd_error)?;
    let mut delta = Vec::with_capacity(compress_bound(target.len()));
    context.compress2(&mut delta, target).map_err(zstd_error)?;
    Ok(delta)
}

/// Reverses [`make_delta`], and checks the result against `target`.
pub fn apply_delta(base: &[u8], delta: &[u8], target: Blob) -> io::Result<Vec<u8>> {
    if target.size > MAX_DELTA_INPUT {
        return Err(io::Error::other("the target of the delta is too large"));
    }
    let mut context = zstd::zstd_safe::DCtx::create();
    context.ref_prefix(base).map_err(zstd_error)?;
    let mut result = Vec::with_capacity(target.size as usize);
    context.decompress(&mut result, delta).map_err(zstd_error)?;
    if Blob::of(&result) != target {
        return Err(io::Error::other("the delta did not produce the wanted content"));
    }
    Ok(result)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn noise(length: usize) -> Vec<u8> {
        let mut bytes = vec![0; length];
        blake3::Hasher::new().finalize_xof().fill(&mut bytes);
        bytes
    }

    #[test]
    fn a_delta_carries_only_what_changed() {
        let base = noise(200_000);
        let target = [&base[..90_000], b"a new function", &base[90_000..]].concat();
        let delta = make_delta(&base, &target).unwrap();
        assert!(delta.len() < 500, "{}", delta.len());
        assert_eq!(apply_delta(&base, &delta, Blob::of(&target)).unwrap(), target);
        assert!(apply_delta(&vec![0; 200_000], &delta, Blob::of(&target)).is_err());
    }

    #[test]
    fn a_packed_chunk_cannot_explode() {
        assert_eq!(unpack(&pack(&[7; CHUNK]).unwrap()).unwrap(), [7; CHUNK]);
        assert!(unpack(&pack(&[7; CHUNK + 1]).unwrap()).is_err());
        assert_eq!(pack(&noise(1000)), None);
    }

    #[test]
    fn a_packed_chunk_is_a_zstd_frame_and_a_delta_is_one_that_refers_to_its_base() {
        // The magic, a size of 5, and a last block that repeats one byte.
        assert_eq!(unpack(b"\x28\xb5\x2f\xfd\x20\x05\x2b\0\0x").unwrap(), b"xxxxx");
        const DELTA: &[u8] =
            b"\x28\xb5\x2f\xfd\x20\x28\x6d\x00\x00\x38\x54\x6f\x64\x61\x79\x3a\x20\x01\x00\x6b\x54\x46";
        let (base, target) = (b"The way to upgrade never changes.", b"Today: The way to upgrade never changes.");
        assert_eq!(apply_delta(base, DELTA, Blob::of(target)).unwrap(), target);
    }
}
