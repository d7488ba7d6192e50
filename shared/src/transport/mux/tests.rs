use proptest::prelude::*;
use tokio::io::{AsyncReadExt, duplex};

use super::*;
use crate::transport::MAX_STREAMS;

const WINDOW: u32 = 64 << 10;

fn pair() -> (Mux, Mux) {
    let (near, far) = duplex(1000);
    (Mux::client(near, WINDOW), Mux::server(far, WINDOW))
}

/// On paused time, a timeout passes only once nothing else can move.
async fn is_stuck(work: impl Future) -> bool {
    timeout(Duration::from_secs(1), work).await.is_err()
}

fn frame(kind: u8, id: u32, number: u32) -> Vec<u8> {
    [&[kind][..], &id.to_be_bytes(), &number.to_be_bytes()].concat()
}

#[test]
fn the_frames_keep_their_bytes() {
    const GOLDEN: &[u8] = b"\x01\0\0\0\x01\0\0\0\0\x03\0\0\0\x01\0\0\xc0\0\x02\0\0\0\x01\0\0\0\x02hi\
        \x04\0\0\0\x01\0\0\0\0\x05\0\0\0\x01\0\0\0\0\x07\0\0\0\0\0\0\0\x03bye";
    let mut client = State::new(true, WINDOW);
    client.ping();
    assert_eq!(std::mem::take(&mut client.unsent), b"\x06\0\0\0\0\0\0\0\0");
    let id = client.open().unwrap();
    assert_eq!(client.write(id, b"hi", false), Some(Ok(2)));
    client.finish(id);
    client.stop(id);
    client.close(b"bye");
    assert_eq!(client.unsent, GOLDEN);

    let (mut server, mut read) = (State::new(false, WINDOW), [0; 8]);
    GOLDEN.chunks(1).for_each(|byte| server.take_in(byte));
    assert_eq!((server.read(1, &mut read), &read[..2]), (Some(2), &b"hi"[..]));
    assert_eq!((server.read(1, &mut read), server.is_delivered(1)), (Some(0), true));
    assert_eq!(server.ending, Some(Ending::Closed("bye".into())));
}

#[tokio::test(start_paused = true)]
async fn a_stream_that_is_not_read_holds_up_only_itself() {
    let (client, server) = pair();
    let ((_ask, mut bulk), (mut report, _answer)) = (client.open().await.unwrap(), client.open().await.unwrap());
    let ((mut blob, _), (_, mut reports)) = (server.accept().await.unwrap(), server.accept().await.unwrap());
    let content: Vec<u8> = (0..1_000_000u32).map(|index| (index % 251) as u8).collect();
    let mut sending = pin!(async {
        blob.write_all(&content).await.unwrap();
        blob.shutdown().await.unwrap();
        blob.delivered().await;
    });
    assert!(is_stuck(&mut sending).await);
    report.write_u32(7).await.unwrap();
    assert_eq!(reports.read_u32().await.unwrap(), 7);

    let mut arrived = Vec::new();
    let (read, undelivered) = tokio::join!(bulk.read_to_end(&mut arrived), is_stuck(&mut sending));
    assert!(read.is_ok() && arrived == content && undelivered);
    drop(bulk);
    sending.await;
}

#[test]
fn a_preferred_stream_finds_room_when_the_others_have_none() {
    let mut client = State::new(true, WINDOW);
    let (bulk, session) = (client.open().unwrap(), client.open().unwrap());
    client.take_in(&frame(3, bulk, u32::MAX));
    while client.write(bulk, &[0; 20_000], false).is_some() {}
    assert!(client.unsent.len() < 64 << 10);
    assert_eq!(client.write(session, b"news", true), Some(Ok(4)));
}

#[tokio::test(start_paused = true)]
async fn the_next_stream_waits_until_both_sides_have_let_go_of_one() {
    let (client, server) = pair();
    let (mut near, mut far) = (Vec::new(), Vec::new());
    for _ in 0..MAX_STREAMS {
        near.push(client.open().await.unwrap());
        far.push(server.accept().await.unwrap());
    }
    for _ in 0..20 {
        near.pop();
        assert!(is_stuck(client.open()).await);
        far.pop();
        near.push(client.open().await.unwrap());
        far.push(server.accept().await.unwrap());
    }
}

#[tokio::test(start_paused = true)]
async fn an_idle_link_lasts_a_silent_one_ends_and_a_close_gives_its_reason() {
    let (client, server) = pair();
    sleep(IDLE_TIMEOUT * 10).await;
    client.close("upgrading");
    assert_eq!(
        (server.closed().await, client.closed().await),
        (Ending::Closed("upgrading".into()), Ending::ClosedHere)
    );

    for start in [Mux::client, Mux::server] {
        let ((near, _far), began) = (duplex(1000), Instant::now());
        assert_eq!(start(near, WINDOW).closed().await, Ending::Silent);
        assert_eq!(began.elapsed().as_secs(), IDLE_TIMEOUT.as_secs());
    }
}

#[tokio::test(start_paused = true)]
async fn a_close_is_over_once_the_peer_has_its_reason_or_has_had_its_time() {
    let ((client, server), began) = (pair(), Instant::now());
    assert!(is_stuck(server.parted()).await);
    server.close("stopping");
    server.parted().await;
    assert_eq!((client.ending(), began.elapsed().as_secs()), (Some(Ending::Closed("stopping".into())), 1));

    let ((near, _deaf), began) = (duplex(1), Instant::now());
    let server = Mux::server(near, WINDOW);
    server.close("stopping");
    server.parted().await;
    assert_eq!(began.elapsed().as_secs(), FAREWELL.as_secs());
}

#[tokio::test(start_paused = true)]
async fn a_slow_upload_is_not_met_with_silence() {
    let (mut client, far) = duplex(1000);
    let _server = Mux::server(far, WINDOW);
    client.write_all(&[frame(1, 1, 0), frame(2, 1, 100)].concat()).await.unwrap();
    client.read_exact(&mut [0; 9]).await.unwrap();
    for _ in 0..10 {
        sleep(KEEP_ALIVE).await;
        client.write_u8(0).await.unwrap();
        assert!(!is_stuck(client.read_exact(&mut [0; 9])).await);
    }
}

#[test]
fn a_peer_that_takes_more_than_its_share_is_cut_off() {
    let open = |id| frame(1, id, 0);
    let too_many: Vec<u8> = (1..=MAX_STREAMS + 1).flat_map(open).collect();
    for (bytes, fault) in [
        (too_many, "out of turn"),
        ([open(1), frame(2, 1, WINDOW + 1)].concat(), "more than it may"),
        (frame(2, 1, 1), "fits no stream"),
        (frame(7, 0, u32::MAX), "fits no stream"),
    ] {
        let mut server = State::new(false, WINDOW);
        server.take_in(&bytes);
        assert!(server.ending.unwrap().to_string().contains(fault));
    }
    let mut server = State::new(false, WINDOW);
    for id in 1..20_000 {
        server.take_in(&[open(id), frame(4, id, 0), frame(5, id, 0)].concat());
        server.finish(id);
        server.stop(id);
    }
    assert!(server.ending.unwrap().to_string().contains("does not read") && server.unsent.len() < 300 << 10);
}

proptest! {
    #![proptest_config(ProptestConfig {
        rng_seed: proptest::test_runner::RngSeed::Fixed(1),
        failure_persistence: None,
        ..ProptestConfig::default()
    })]

    #[test]
    fn no_frames_cause_a_panic(steps in prop::collection::vec((2..7u8, 1..3u32, 0..40_000u32, 0..9u8), 0..40)) {
        let mut server = State::new(false, WINDOW);
        server.take_in(&[frame(1, 1, 0), frame(1, 2, 0)].concat());
        for (kind, id, number, act) in steps {
            let bytes = [frame(kind, id, number), vec![0; if kind == 2 { number as usize } else { 0 }]].concat();
            for part in bytes.chunks(7001) {
                server.take_in(part);
                match act {
                    0 => server.stop(id),
                    1 => server.finish(id),
                    2 => drop(server.write(id, &[0; 9000], true)),
                    _ => prop_assert!(server.read(id, &mut [0; 5000]) <= Some(5000)),
                }
            }
        }
    }
}
