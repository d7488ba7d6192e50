//! The frames that carry streams over TCP: however they are cut, they say the same, and take bounded memory.
#![allow(clippy::unwrap_used, reason = "a panic is how a check fails")]

use super::state::State;
use crate::transport::MAX_STREAMS;

const WINDOW: u32 = 16 << 10;

/// Two bytes choose the side, how the rest is cut and what this side does meanwhile. The rest is from the peer.
pub fn seeds() -> Vec<Vec<u8>> {
    let frame = |kind: u8, id: u32, number: u32| [&[kind][..], &id.to_be_bytes(), &number.to_be_bytes()].concat();
    let talk = [frame(2, 1, 5), b"hello".into(), frame(3, 1, 99), frame(6, 0, 0), frame(4, 1, 0), frame(5, 1, 0)];
    let talk = [talk.concat(), frame(7, 0, 3), b"bye".into()].concat();
    vec![[vec![4, 0b0001_1011], frame(1, 1, 0), frame(1, 2, 0), talk.clone()].concat(), [vec![17, 0], talk].concat()]
}

fn side(is_client: bool) -> State {
    let mut state = State::new(is_client, WINDOW);
    if is_client {
        assert_eq!([state.open(), state.open()], [Some(1), Some(2)]);
    }
    state
}

fn unread(state: &mut State, id: u32) -> Vec<u8> {
    let (mut all, mut buffer) = (Vec::new(), [0; 512]);
    while let Some(count @ 1..) = state.read(id, &mut buffer) {
        all.extend(&buffer[..count]);
    }
    all
}

pub fn check(bytes: &[u8]) {
    let [cut, acts, bytes @ ..] = bytes else { return };
    let (is_client, pieces) = (cut % 2 == 1, bytes.chunks(usize::from(cut / 2) + 1));
    let [mut whole, mut cut, mut busy] = [is_client; 3].map(side);
    whole.take_in(bytes);
    for (turn, piece) in (0..).zip(pieces) {
        cut.take_in(piece);
        busy.take_in(piece);
        let id = turn / 4 % 3 + 1;
        match acts >> (turn % 4 * 2) & 3 {
            0 => _ = (busy.accept(), unread(&mut busy, id)),
            1 => assert!(busy.write(id, piece, false).is_none_or(|written| written.unwrap_or(0) <= piece.len())),
            2 => busy.finish(id),
            _ => busy.stop(id),
        }
    }
    assert_eq!((&cut.ending, &cut.unsent), (&whole.ending, &whole.unsent));
    assert!(std::iter::from_fn(|| whole.accept()).count() <= MAX_STREAMS as usize);
    let mut total = 0;
    for id in 0..=MAX_STREAMS + 1 {
        let data = unread(&mut whole, id);
        assert!(data.len() <= WINDOW as usize && data == unread(&mut cut, id));
        total += data.len();
    }
    assert!(total <= bytes.len());

    // What one side writes, the other reads.
    let (mut client, mut server) = (side(true), side(false));
    let written = client.write(2, bytes, false).unwrap().unwrap();
    client.finish(2);
    server.take_in(&client.unsent);
    assert_eq!((unread(&mut server, 2), server.read(2, &mut [0])), (bytes[..written].to_vec(), Some(0)));
}
