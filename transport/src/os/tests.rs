//! What every platform's back end must do alike.

use super::*;
use crate::error::ErrorKind;
use std::collections::VecDeque;
use std::thread;
use std::time::Duration;

const PATIENCE: Option<Duration> = Some(Duration::from_secs(60));

fn is_ready(link: &Link, timeout: Option<Duration>) -> bool {
    let mut ready = false;
    wait_any(&[link.source()], timeout, |_| ready = true).unwrap();
    ready
}

fn accept(listener: &mut Listener) -> Link {
    loop {
        let mut ready = false;
        wait_any(&[listener.source()], PATIENCE, |_| ready = true).unwrap();
        assert!(ready, "nobody connected");
        if let Some(link) = listener.accept().unwrap() {
            return link;
        }
    }
}

/// The receiver's end and the sender's.
pub(crate) fn pair() -> (Link, Link) {
    let name = names::fresh().unwrap();
    let mut listener = Listener::bind(&name).unwrap();
    // On a thread that ends, which on Windows cancels what it has started.
    let sender = thread::spawn(move || Link::connect(&name).unwrap().unwrap());
    (accept(&mut listener), sender.join().unwrap())
}

fn read_to_end(link: &Link, handles: &mut VecDeque<crate::Result<Handle>>) -> Vec<u8> {
    let (mut all, mut bytes) = (Vec::new(), [0; 100]);
    loop {
        assert!(is_ready(link, PATIENCE));
        match link.receive(&mut bytes, handles) {
            Received::Bytes(len) => all.extend(&bytes[..len]),
            Received::Nothing => {}
            Received::Closed => return all,
        }
    }
}

#[test]
fn a_full_link_refuses_whole_messages_and_delivers_the_rest_after_its_end() {
    let (receiver, sender) = pair();
    let mut sent = Vec::new();
    let refusal = (0_usize..).find_map(|number| {
        let message = [number as u8; 333];
        let outcome = sender.send(&message, &[]);
        outcome.map(|()| sent.extend(message)).err()
    });
    assert_eq!(refusal.unwrap().kind(), ErrorKind::Timeout);
    sender.shut_down();
    assert!(read_to_end(&receiver, &mut VecDeque::new()) == sent);
    assert_eq!(
        receiver.send(b"x", &[]).unwrap_err().kind(),
        ErrorKind::PeerDied
    );
}

#[test]
fn a_segment_in_a_link_outlives_the_end_that_sent_it() {
    let (receiver, sender) = pair();
    let segment = Segment::create_anonymous(100).unwrap();
    // SAFETY: the byte is mapped, and nothing else uses it.
    unsafe { segment.map().unwrap().as_ptr().write(7) };
    receiver.send(b"lent", &[segment.handle()]).unwrap();
    drop((receiver, segment));

    let mut handles = VecDeque::new();
    assert_eq!(read_to_end(&sender, &mut handles), b"lent");
    assert_eq!(handles.len(), 1);
    let segment = Segment::from_handle(handles.pop_front().unwrap().unwrap(), 100).unwrap();
    // SAFETY: as above.
    assert_eq!(unsafe { segment.map().unwrap().as_ptr().read() }, 7);
}

#[test]
fn the_end_of_a_link_is_seen_past_unread_bytes() {
    let (receiver, sender) = pair();
    receiver
        .send(b"a", &[Bell::new().unwrap().handle()])
        .unwrap();
    assert_eq!(
        sender.receive(&mut [0; 9], &mut VecDeque::new()),
        Received::Bytes(1)
    );
    receiver.send(b"unread", &[]).unwrap();
    receiver.shut_down();
    sender.wait_for_end();
    assert_eq!(read_to_end(&sender, &mut VecDeque::new()), b"unread");
}

#[test]
fn a_name_is_free_once_its_listener_is_gone_although_senders_linger() {
    let name = format!("channel-{}", names::random().unwrap());
    let mut listener = Listener::bind(&name).unwrap();
    assert_eq!(
        Listener::bind(&name).unwrap_err().kind(),
        ErrorKind::AlreadyExists
    );
    let _other_case = Listener::bind(&name.to_uppercase()).unwrap();
    let _lingering = (
        Link::connect(&name).unwrap().unwrap(),
        accept(&mut listener),
    );
    drop(listener);
    assert!(Link::connect(&name).unwrap().is_none());
    let _successor = Listener::bind(&name).unwrap();
    assert!(Link::connect(&name).unwrap().is_some());
}

#[test]
fn a_segment_large_enough_for_huge_pages_starts_as_zeros_and_is_shared_to_its_last_byte() {
    for len in [4 << 20, (6 << 20) - 1, (6 << 20) + 4097] {
        let segment = Segment::create_anonymous(len).unwrap();
        let writer = segment.map().unwrap();
        segment.reserve().unwrap();
        let reader = segment.map().unwrap();
        for offset in (0..len).step_by(4093).chain([len - 1]) {
            // SAFETY: the offset lies in both mappings, which nothing else uses.
            unsafe {
                assert_eq!(reader.as_ptr().add(offset).read_volatile(), 0);
                writer.as_ptr().add(offset).write_volatile(7);
                assert_eq!(reader.as_ptr().add(offset).read_volatile(), 7);
            }
        }
    }
}

#[test]
fn a_discard_counts_only_the_whole_pages_that_the_kernel_freed() {
    let page = page_size();
    let segment = Segment::create_anonymous(4 * page).unwrap();
    segment.reserve().unwrap();
    let mapping = segment.map().unwrap();
    // SAFETY: nothing uses the segment.
    let discard = |range| unsafe { mapping.discard(range) };
    assert_eq!(discard(1..page + 1), 0);
    let expected = if cfg!(target_os = "macos") { 0 } else { 2 };
    assert_eq!(discard(1..3 * page + 1), expected * page);
}

#[cfg(target_os = "linux")]
#[test]
fn a_peer_cannot_shorten_a_memfd() {
    let segment = Segment::create_anonymous(8192).unwrap();
    let shortened = nix::unistd::ftruncate(segment.handle(), 0);
    assert_eq!(shortened, Err(nix::errno::Errno::EPERM));
}
