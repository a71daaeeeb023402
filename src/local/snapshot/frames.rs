//! A snapshot's outer form: a signature and a version, and then frames that each have a checksum.

use std::io::{self, Read, Write};

use crc32fast::Hasher;
use serde::Serialize;
use serde::de::DeserializeOwned;

use super::records::Frame;
use crate::model::error::{Error, ErrorKind};

const SIGNATURE: [u8; 8] = *b"penstock";
const VERSION: u32 = 1;

pub(super) fn invalid(why: impl std::fmt::Display) -> Error {
    Error::new(
        ErrorKind::Snapshot,
        format_args!("cannot restore the snapshot: {why}"),
    )
}

pub(super) fn corrupt(why: impl std::fmt::Display) -> Error {
    invalid(format_args!("it is corrupt: {why}"))
}

pub(super) fn cannot_write(cause: io::Error) -> Error {
    Error::caused(ErrorKind::System, "cannot write the snapshot", cause)
}

fn cannot_read(cause: io::Error) -> Error {
    match cause.kind() {
        io::ErrorKind::UnexpectedEof => invalid("it is cut short"),
        _ => Error::caused(ErrorKind::System, "cannot read the snapshot", cause),
    }
}

/// Decodes all of `bytes` as one value.
pub(super) fn decode<T: DeserializeOwned>(bytes: &[u8]) -> Option<T> {
    let (value, rest) = postcard::take_from_bytes(bytes).ok()?;
    rest.is_empty().then_some(value)
}

pub(super) fn encode(value: &impl Serialize, bytes: &mut Vec<u8>) -> Result<(), Error> {
    let encoded = postcard::to_io(value, bytes).map(drop);
    encoded.map_err(|cause| Error::caused(ErrorKind::Snapshot, "cannot encode a key", cause))
}

/// Each checksum covers all the frames so far, so one that is missing or out of place shows too.
pub(super) struct Frames<T> {
    io: T,
    checksum: Hasher,
    buffer: Vec<u8>,
}

impl<T> Frames<T> {
    fn new(io: T) -> Self {
        let (checksum, buffer) = (Hasher::new(), Vec::new());
        Self {
            io,
            checksum,
            buffer,
        }
    }

    fn checksum(&mut self) -> [u8; 4] {
        self.checksum.update(&self.buffer);
        self.checksum.clone().finalize().to_le_bytes()
    }
}

impl<W: Write> Frames<W> {
    pub(super) fn create(mut io: W) -> Result<Self, Error> {
        let head = [&SIGNATURE[..], &VERSION.to_le_bytes()].concat();
        io.write_all(&head).map_err(cannot_write)?;
        Ok(Self::new(io))
    }

    pub(super) fn write(&mut self, frame: &Frame) -> Result<(), Error> {
        self.buffer.clear();
        encode(frame, &mut self.buffer)?;
        let (length, checksum) = ((self.buffer.len() as u64).to_le_bytes(), self.checksum());
        let parts = [&length[..], &self.buffer, &checksum];
        parts
            .into_iter()
            .try_for_each(|part| self.io.write_all(part))
            .map_err(cannot_write)
    }

    pub(super) fn finish(mut self) -> Result<(), Error> {
        self.io.flush().map_err(cannot_write)
    }
}

impl<R: Read> Frames<R> {
    pub(super) fn open(io: R) -> Result<Self, Error> {
        let mut frames = Self::new(io);
        // A short file that starts otherwise is foreign, not cut.
        frames.fill(SIGNATURE.len() as u64)?;
        if !SIGNATURE.starts_with(&frames.buffer) {
            return Err(invalid("it is not a penstock snapshot"));
        }
        match u32::from_le_bytes(frames.bytes()?) {
            VERSION => Ok(frames),
            0 => Err(corrupt("its format version is 0")),
            version => Err(invalid(format_args!(
                "its format version is {version}, which is newer than this penstock's, {VERSION}"
            ))),
        }
    }

    /// The next frame's payload.
    pub(super) fn read(&mut self) -> Result<&[u8], Error> {
        let length = u64::from_le_bytes(self.bytes()?);
        self.fill(length)?;
        if self.bytes()? != self.checksum() {
            return Err(corrupt("a checksum does not match"));
        }
        Ok(&self.buffer)
    }

    /// Reads up to `length` bytes. The buffer grows as they come, so a false length costs nothing.
    fn fill(&mut self, length: u64) -> Result<(), Error> {
        self.buffer.clear();
        let read = self.io.by_ref().take(length).read_to_end(&mut self.buffer);
        read.map(drop).map_err(cannot_read)
    }

    fn bytes<const N: usize>(&mut self) -> Result<[u8; N], Error> {
        let mut bytes = [0; N];
        self.io.read_exact(&mut bytes).map_err(cannot_read)?;
        Ok(bytes)
    }
}
