//! Frames, the assembler, packed chunks and deltas.

use std::collections::BTreeSet;
use std::pin::pin;
use std::sync::LazyLock;
use std::task::{Context, Poll, Waker};

use crate::blob::{self, Blob, Hash};
use crate::desired::{Desired, Resource};
use crate::wire::tests::golden;
use crate::wire::{self, Assembler, MAX_FRAME, Message, ResourceFrame, WireError};

const BASE: &[u8] = b"the binary that a node runs today, and that a delta begins from";
const TARGET: &[u8] = b"the binary that a node runs tomorrow, and that a delta begins from";

static KINDS: LazyLock<Vec<String>> =
    LazyLock::new(|| golden::resources().into_iter().map(|(_, frame)| frame.kind).collect());

pub fn seeds() -> Vec<Vec<u8>> {
    let chunks = [blob::pack(&[7; 5000]).unwrap(), blob::make_delta(BASE, TARGET).unwrap()].map(Message::PackedChunk);
    let messages = golden::messages().into_iter().map(|(message, ..)| message).chain(chunks);
    let bodies = (0..).zip(golden::resources()).map(|(kind, (_, frame))| [vec![kind], frame.body].concat());
    messages.map(|message| message.encode().unwrap()).chain(bodies).chain([golden::desired().1.concat()]).collect()
}

pub fn check(bytes: &[u8]) {
    assemble(bytes).iter().for_each(desired);
    // Few edits leave a length right, so the bytes are also taken for a body with no length before it.
    if let [high, low, _, _, _, _, body @ ..] = bytes {
        let kind = u16::from_be_bytes([*high, *low]);
        match Message::decode(kind, body.to_vec()) {
            Ok(decoded) => {
                assert_eq!(decoded.kind(), kind);
                message(&decoded);
            }
            Err(error) => assert!(matches!(error, WireError::Malformed { .. }), "{error}"),
        }
    }
    if let [kind, body @ ..] = bytes
        && let Some(kind) = KINDS.get(usize::from(*kind))
    {
        let resource = ResourceFrame { key: "key".into(), kind: kind.clone(), body: body.to_vec() }.into_resource();
        let again = ResourceFrame::of(&resource).unwrap();
        assert_eq!(again.kind, *kind);
        assert!(is_unknown(&resource) || again.into_resource() == resource, "{resource:?}");
    }
}

/// It has lost its body, so it cannot be sent on.
fn is_unknown(resource: &Resource) -> bool {
    matches!(resource, Resource::Unknown { .. })
}

fn read(bytes: &mut &[u8]) -> Result<Option<Message>, WireError> {
    match pin!(wire::read(bytes, MAX_FRAME)).poll(&mut Context::from_waker(Waker::noop())) {
        Poll::Ready(result) => result,
        Poll::Pending => unreachable!("a slice is always ready"),
    }
}

/// The whole states before the first error.
fn assemble(mut bytes: &[u8]) -> Vec<Desired> {
    let (mut assembler, mut states) = (Assembler::default(), Vec::new());
    loop {
        let before = bytes;
        let Ok(Some(message)) = read(&mut bytes) else { return states };
        let length = u32::from_be_bytes(before[2..6].try_into().unwrap()) as usize;
        assert_eq!(before.len() - bytes.len(), 6 + length, "the reader lost its place");
        let Ok(state) = assembler.push(message) else { return states };
        states.extend(state);
    }
}

fn message(message: &Message) {
    // Bytes are compared, since a load may be NaN.
    let frame = message.encode().unwrap();
    assert_eq!(read(&mut &frame[..]).unwrap().unwrap().encode().unwrap(), frame);
    assert!(read(&mut &frame[..frame.len() - 1]).is_err());
    match message {
        Message::PackedChunk(packed) => {
            assert!(blob::unpack(packed).unwrap_or_default().len() <= blob::CHUNK);
            assert!(blob::apply_delta(BASE, packed, Blob::of(TARGET)).ok().is_none_or(|result| result == TARGET));
        }
        Message::Chunk(chunk) if chunk.len() <= 512 => {
            assert!(blob::pack(chunk).is_none_or(|packed| blob::unpack(&packed).unwrap() == *chunk));
            let (base, target) = chunk.split_at(chunk.len() / 2);
            let delta = blob::make_delta(base, target).unwrap();
            assert_eq!(blob::apply_delta(base, &delta, Blob::of(target)).unwrap(), target);
        }
        _ => {}
    }
}

fn desired(state: &Desired) {
    let keys: BTreeSet<_> = state.resources.iter().map(|resource| resource.key()).collect();
    assert_eq!(keys.len(), state.resources.len());
    assert!(state.inline.iter().all(|(hash, content)| Hash::of(content) == *hash));
    assert!(state.inline.values().map(Vec::len).sum::<usize>() as u64 <= blob::MAX_INLINE_TOTAL);
    if !state.resources.iter().any(is_unknown) {
        assert_eq!(assemble(&wire::frames(state).unwrap()), std::slice::from_ref(state));
    }
}
