//! The stream, sink and I/O adapters, on tokio's paused clock.

use std::cell::Cell;
use std::future::poll_fn;
use std::pin::{Pin, pin};
use std::task::{Context, Poll};

use futures_util::future::join_all;
use futures_util::{Sink, SinkExt, StreamExt, sink, stream};
use penstock::{Clock, KeyedLimiter, PacedIo, PacedKey, PacedSink, PacedStream};
use tokio::io::{AsyncReadExt, AsyncWrite, AsyncWriteExt, duplex};
use tokio::time::{Instant, sleep, sleep_until, timeout};

use crate::tasks::on_tokio;
use crate::{KINDS, ms, quota, secs};

fn bytes(len: usize) -> Vec<u8> {
    (0..len).map(|n| (n % 251) as u8).collect()
}

#[tokio::test(start_paused = true)]
async fn a_stream_yields_its_items_at_the_rate_and_pays_for_no_more() {
    let (limiter, start) = (on_tokio("10/s burst 2 queue 0"), Instant::now());
    let items = PacedStream::new(stream::iter(0..5), &*limiter);
    let times: Vec<_> = items
        .map(|item| (item, start.elapsed().as_millis()))
        .collect()
        .await;
    assert_eq!(times, [(0, 0), (1, 0), (2, 100), (3, 200), (4, 300)]);
    sleep(ms(100)).await;
    assert_eq!(limiter.available(), 1);
}

#[tokio::test(start_paused = true)]
async fn a_weighed_stream_pays_for_each_item_by_its_weight_even_above_the_burst() {
    for (kind, ends) in [
        ("", [0, 0, 1_900, 2_000]),
        ("fixed", [0, 0, 2_000, 2_000]),
        ("log", [0, 0, 2_000, 2_000]),
    ] {
        let (limiter, start) = (on_tokio(&format!("1000/s {kind}")), Instant::now());
        let items =
            PacedStream::weighed(stream::iter([400, 0, 2_500, 100]), limiter.clone(), |&n| n);
        let times: Vec<_> = items.map(|_| start.elapsed().as_millis()).collect().await;
        assert_eq!((times, limiter.available()), (ends.to_vec(), 0), "{kind}");
    }
}

#[tokio::test(start_paused = true)]
async fn adapters_on_one_key_share_its_bucket_and_keep_its_plan() {
    let users = KeyedLimiter::<u8>::builder(quota("1000/s")).clock(Clock::tokio());
    let (users, start) = (std::sync::Arc::new(users.build().unwrap()), Instant::now());
    let free = PacedKey::new(users.clone(), 1);
    let pro = PacedKey::new(users.clone(), 2)
        .with_quota(quota("4000/s"))
        .unwrap();
    let upload = async |key| {
        PacedIo::new(Vec::new(), key)
            .write_all(&bytes(4_000))
            .await
            .unwrap();
        start.elapsed().as_secs()
    };
    let times = join_all([&free, &free, &pro, &pro].map(|key| upload(key.clone()))).await;
    assert_eq!((times[0].max(times[1]), times[2].max(times[3])), (7, 1));

    let mut outbox = PacedSink::new(Vec::new(), PacedKey::new(&*users, 3));
    outbox.send(()).await.unwrap();
    assert_eq!(users.available(&3), 999);
    assert!(free.with_quota(quota("5/s burst 0")).is_err());
}

#[tokio::test(start_paused = true)]
async fn buffers_larger_than_the_burst_pass_whole_at_the_rate() {
    let data = bytes(10_500);
    for kind in KINDS {
        let allowed = ms(9_500)..=ms(10_550);
        let (limiter, start) = (on_tokio(&format!("1000/s {kind}")), Instant::now());
        let mut writer = PacedIo::new(Vec::new(), limiter);
        writer.write_all(&data).await.unwrap();
        assert_eq!(writer.get_ref(), &data);
        assert!(
            allowed.contains(&start.elapsed()),
            "{kind} {:?}",
            start.elapsed()
        );

        let (limiter, start) = (on_tokio(&format!("1000/s {kind}")), Instant::now());
        let mut read = vec![0; data.len()];
        PacedIo::new(&data[..], limiter)
            .read_exact(&mut read)
            .await
            .unwrap();
        assert_eq!(read, data);
        assert!(
            allowed.contains(&start.elapsed()),
            "{kind} {:?}",
            start.elapsed()
        );
    }
}

#[tokio::test(start_paused = true)]
async fn a_fast_copy_keeps_its_rate_despite_the_timer() {
    for text in [
        "10000000/s burst 4096",
        "10000000/s burst 65536",
        "10000000/s burst 4096 and 20000000/s",
    ] {
        let (limiter, start) = (on_tokio(text), Instant::now());
        let mut source = tokio::io::repeat(0).take(10_000_000);
        tokio::io::copy(&mut source, &mut PacedIo::new(tokio::io::sink(), limiter))
            .await
            .unwrap();
        assert!(
            start.elapsed().abs_diff(secs(1)) <= ms(10),
            "{text} {:?}",
            start.elapsed()
        );
    }
}

#[tokio::test(start_paused = true)]
async fn only_the_bytes_that_pass_are_paid_for() {
    let (limiter, (near, mut far)) = (on_tokio("1000/day"), duplex(10));
    let mut io = PacedIo::new(near, limiter.clone());
    assert!(timeout(ms(1), io.read(&mut [0; 500])).await.is_err());
    far.write_all(b"abc").await.unwrap();
    assert_eq!(io.read(&mut [0; 500]).await.unwrap(), 3);
    assert_eq!(io.write(&[0; 500]).await.unwrap(), 10);
    drop(io);
    assert_eq!(limiter.available(), 987);
}

#[tokio::test(start_paused = true)]
async fn a_cancelled_read_loses_no_byte() {
    let (data, limiter) = (bytes(300), on_tokio("100/s"));
    let (mut reader, mut read) = (PacedIo::new(&data[..], limiter), Vec::new());
    while read.len() < 200 {
        let _ = timeout(ms(30), reader.read_buf(&mut read)).await;
    }
    let (rest, buffered) = reader.into_parts();
    assert_eq!([&read, &buffered, rest].concat(), data);
}

#[tokio::test(start_paused = true)]
async fn a_write_goes_on_under_a_smaller_burst() {
    let limiter = on_tokio("1000/s");
    let mut writer = PacedIo::new(Vec::new(), limiter.clone());
    let shrink = async {
        sleep(ms(10)).await;
        limiter.set_quota(quota("1000/s burst 10")).unwrap();
    };
    let (written, ()) = tokio::join!(timeout(secs(2), writer.write_all(&[0; 2_000])), shrink);
    written.unwrap().unwrap();
}

#[tokio::test(start_paused = true)]
async fn a_cancelled_read_does_not_strand_a_write() {
    let (limiter, (near, mut far), start) = (on_tokio("100/s"), duplex(1_000), Instant::now());
    let mut io = PacedIo::new(near, limiter.clone());
    limiter.try_acquire(100).unwrap();
    far.write_all(&[1; 50]).await.unwrap();
    assert!(timeout(ms(10), io.read(&mut [0; 50])).await.is_err());
    timeout(secs(60), io.write_all(&[2; 50]))
        .await
        .unwrap()
        .unwrap();
    assert!(
        (ms(1_000)..=ms(1_010)).contains(&start.elapsed()),
        "{:?}",
        start.elapsed()
    );

    // The read was paid for in its turn, and only once.
    let paid = Instant::now();
    assert_eq!(io.read(&mut [0; 50]).await.unwrap(), 50);
    assert_eq!((paid.elapsed(), limiter.available()), (ms(0), 0));
}

#[tokio::test(start_paused = true)]
async fn streams_that_are_no_longer_polled_strand_nobody() {
    let (limiter, start) = (on_tokio("10/s burst 1"), Instant::now());
    limiter.try_acquire(1).unwrap();
    let mut streams = [0, 1, 2].map(|_| PacedStream::new(stream::repeat(()), limiter.clone()));
    for items in &mut streams {
        assert!(timeout(ms(1), items.next()).await.is_err());
    }
    timeout(secs(60), limiter.acquire(1))
        .await
        .unwrap()
        .unwrap();
    assert!(
        (ms(400)..=ms(420)).contains(&start.elapsed()),
        "{:?}",
        start.elapsed()
    );
}

#[tokio::test(start_paused = true)]
async fn a_stream_that_is_no_longer_polled_does_not_block_tries() {
    let limiter = on_tokio("10/s burst 1");
    limiter.try_acquire(1).unwrap();
    let mut items = PacedStream::new(stream::repeat(()), limiter.clone());
    assert!(timeout(ms(1), items.next()).await.is_err());
    sleep(secs(1)).await;
    if let Err(denied) = limiter.try_acquire(1) {
        sleep(denied.retry_after().unwrap()).await;
        limiter.try_acquire(1).unwrap();
    }
    // Time has already returned the token that was set aside, so the drop must not.
    drop(items);
    assert_eq!(limiter.available(), 0);
}

#[tokio::test(start_paused = true)]
async fn idle_streams_do_not_hoard_their_tokens() {
    let limiter = on_tokio("10/s burst 1");
    limiter.try_acquire(1).unwrap();
    let mut streams = Vec::new();
    for _ in 0..20 {
        let mut items = PacedStream::new(stream::repeat(()), limiter.clone());
        assert!(timeout(ms(1), items.next()).await.is_err());
        streams.push(items);
    }
    limiter.acquire(1).await.unwrap();
    let start = Instant::now();
    futures_util::future::join_all(streams.iter_mut().map(StreamExt::next)).await;
    assert!(start.elapsed() >= ms(1_800), "{:?}", start.elapsed());
}

#[tokio::test(start_paused = true)]
async fn writers_that_share_a_window_fill_it() {
    for kind in KINDS {
        let (limiter, start) = (on_tokio(&format!("1000/s {kind}")), Instant::now());
        let write = async || {
            let mut writer = PacedIo::new(tokio::io::sink(), &*limiter);
            for _ in 0..6 {
                writer.write_all(&[0; 600]).await.unwrap();
            }
        };
        tokio::join!(write(), write(), write());
        assert!(
            start.elapsed() <= ms(10_900),
            "{kind} {:?}",
            start.elapsed()
        );
    }
}

#[tokio::test(start_paused = true)]
async fn an_abandoned_write_that_no_longer_fits_strands_nobody() {
    let limiter = on_tokio("100/s");
    limiter.try_acquire(100).unwrap();
    let mut writer = PacedIo::new(Vec::new(), limiter.clone());
    assert!(timeout(ms(1), writer.write(&[0; 100])).await.is_err());
    limiter.set_quota(quota("100/s burst 10")).unwrap();
    timeout(ms(110), limiter.acquire(10))
        .await
        .unwrap()
        .unwrap();
    assert_eq!(writer.write(&[0; 100]).await.unwrap(), 10);
}

#[tokio::test(start_paused = true)]
async fn a_stream_that_is_no_longer_polled_leaves_the_rest_available() {
    let limiter = on_tokio("10/s burst 1");
    limiter.try_acquire(1).unwrap();
    let mut items = PacedStream::new(stream::repeat(()), limiter.clone());
    assert!(timeout(ms(1), items.next()).await.is_err());
    let mut taken = 0;
    for _ in 0..5 {
        sleep(secs(1)).await;
        taken += limiter.take_up_to(1);
    }
    assert_eq!(taken, 4);
}

#[tokio::test(start_paused = true)]
async fn a_flush_does_not_lose_a_pending_writes_wake_up() {
    let (limiter, start) = (on_tokio("100/s"), Instant::now());
    limiter.try_acquire(100).unwrap();
    let mut writer = PacedIo::new(Vec::new(), limiter);
    let write = poll_fn(|context| {
        let written = Pin::new(&mut writer).poll_write(context, &[0; 50]);
        assert!(Pin::new(&mut writer).poll_flush(context).is_ready());
        written
    });
    assert_eq!(timeout(secs(60), write).await.unwrap().unwrap(), 50);
    assert!(start.elapsed() <= ms(505), "{:?}", start.elapsed());
}

#[tokio::test(start_paused = true)]
async fn writers_whose_peers_stall_together_stay_within_the_bound() {
    for (text, bound) in [
        ("1000000/s burst 16384", 16_384 + 52_000),
        ("10000/10ms fixed", 60_000),
        ("10000/10ms log", 60_000),
    ] {
        let (limiter, resume, passed) = (on_tokio(text), Instant::now() + secs(2), Cell::new(0));
        let connection = async || {
            // The pipe is full from the start.
            let (mut near, mut far) = duplex(32_768);
            near.write_all(&[0; 32_768]).await.unwrap();
            let mut writer = PacedIo::new(near, &*limiter);
            let write = async {
                loop {
                    let written = writer.write(&[0; 16_384]).await.unwrap();
                    passed.set(passed.get() + written);
                }
            };
            let read = async {
                sleep_until(resume).await;
                tokio::io::copy(&mut far, &mut tokio::io::sink()).await
            };
            tokio::join!(write, read)
        };
        let all = join_all((0..100).map(|_| connection()));
        assert!(timeout(ms(2_052), all).await.is_err());
        assert!(
            (45_000..=bound).contains(&passed.get()),
            "{text}: {passed:?}"
        );
    }
}

#[tokio::test(start_paused = true)]
async fn a_reader_keeps_no_tokens_beyond_what_it_hands_over() {
    let limiter = on_tokio("100/s");
    limiter.try_acquire(100).unwrap();
    let mut reader = PacedIo::new(tokio::io::repeat(0), limiter.clone());
    assert!(timeout(ms(1), reader.read(&mut [0; 100])).await.is_err());
    assert_eq!(reader.read(&mut [0; 10]).await.unwrap(), 10);
    assert_eq!(limiter.available(), 90);
}

#[tokio::test(start_paused = true)]
async fn an_adapter_that_never_waits_still_lets_other_tasks_run() {
    let limiter = on_tokio("1000000/s");
    let mut items = PacedStream::new(stream::repeat(()), &*limiter);
    let mut outbox = PacedSink::new(sink::drain(), &*limiter);
    let mut writer = PacedIo::new(Vec::new(), &*limiter);
    for adapter in 0..3 {
        let mut work = pin!(async {
            for _ in 0..1_000 {
                match adapter {
                    0 => items.next().await.unwrap(),
                    1 => outbox.send(()).await.unwrap(),
                    _ => writer.write_all(b"ab").await.unwrap(),
                }
            }
        });
        let first_poll = poll_fn(|context| Poll::Ready(work.as_mut().poll(context))).await;
        assert!(first_poll.is_pending(), "adapter {adapter}");
        work.await;
    }
}

/// A sink that sends nothing until it is flushed.
#[derive(Default)]
struct Buffered {
    held: Vec<u8>,
    flushed: Vec<(u8, Instant)>,
}

impl Sink<u8> for Buffered {
    type Error = ();

    fn poll_ready(self: Pin<&mut Self>, _: &mut Context<'_>) -> Poll<Result<(), ()>> {
        Poll::Ready(Ok(()))
    }

    fn start_send(mut self: Pin<&mut Self>, item: u8) -> Result<(), ()> {
        self.held.push(item);
        Ok(())
    }

    fn poll_flush(self: Pin<&mut Self>, _: &mut Context<'_>) -> Poll<Result<(), ()>> {
        let Self { held, flushed } = self.get_mut();
        flushed.extend(held.drain(..).map(|item| (item, Instant::now())));
        Poll::Ready(Ok(()))
    }

    fn poll_close(self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Result<(), ()>> {
        self.poll_flush(context)
    }
}

#[tokio::test(start_paused = true)]
async fn a_sink_passes_its_items_on_at_the_rate_and_pays_for_no_more() {
    let (limiter, start) = (on_tokio("10/s burst 2 queue 0"), Instant::now());
    let mut outbox = PacedSink::new(Buffered::default(), &*limiter);
    stream::iter(0..5)
        .map(Ok)
        .forward(&mut outbox)
        .await
        .unwrap();
    let flushed = outbox.get_ref().flushed.iter();
    let times: Vec<_> = flushed
        .map(|&(item, at)| (item, (at - start).as_millis()))
        .collect();
    assert_eq!(times, [(0, 0), (1, 0), (2, 100), (3, 200), (4, 300)]);
    sleep(ms(100)).await;
    assert_eq!(limiter.available(), 1);
}

#[tokio::test(start_paused = true)]
async fn a_sink_that_is_stalled_or_idle_holds_no_token() {
    let limiter = on_tokio("10/day");
    let stalled = pin!(sink::unfold((), |(), _| std::future::pending::<
        Result<(), ()>,
    >()));
    let mut outbox = PacedSink::new(stalled, &*limiter);
    poll_fn(|context| outbox.poll_ready_unpin(context))
        .await
        .unwrap();
    assert_eq!(limiter.available(), 10);
    outbox.feed(1).await.unwrap();
    assert!(timeout(secs(1), outbox.send(2)).await.is_err());
    assert_eq!(limiter.available(), 9);
    assert_eq!(outbox.into_parts().1, Some(2));
}

#[tokio::test(start_paused = true)]
async fn streams_that_were_left_waiting_do_not_all_yield_at_once() {
    let limiter = on_tokio("10/s burst 1");
    limiter.try_acquire(1).unwrap();
    let mut streams: Vec<_> = (0..20)
        .map(|_| PacedStream::new(stream::repeat(()), &*limiter))
        .collect();
    for items in &mut streams {
        assert!(timeout(ms(1), items.next()).await.is_err());
    }
    limiter.acquire(1).await.unwrap();
    sleep(secs(10)).await;
    let start = Instant::now();
    join_all(streams.iter_mut().map(StreamExt::next)).await;
    assert!(
        (ms(1_900)..=ms(1_920)).contains(&start.elapsed()),
        "{:?}",
        start.elapsed()
    );
}

#[tokio::test(start_paused = true)]
async fn a_count_of_zero_pauses_an_adapter_until_the_quota_changes() {
    let (limiter, start) = (on_tokio("0/s"), Instant::now());
    let mut writer = PacedIo::new(Vec::new(), &*limiter);
    let resume = async {
        sleep(secs(5)).await;
        limiter.set_quota(quota("unlimited")).unwrap();
    };
    let (written, ()) = tokio::join!(writer.write(&[0; 500]), resume);
    assert_eq!(written.unwrap(), 500);
    assert!((secs(5)..=ms(5_100)).contains(&start.elapsed()));
}

#[tokio::test(start_paused = true)]
async fn a_leaky_bucket_passes_bytes_a_millisecond_at_a_time() {
    let (limiter, start) = (on_tokio("1MB/s leaky"), Instant::now());
    let mut writer = PacedIo::new(tokio::io::sink(), limiter);
    assert_eq!(writer.write(&[0; 5_000]).await.unwrap(), 1_000);
    writer.write_all(&[0; 100_000]).await.unwrap();
    assert!(
        (ms(100)..=ms(102)).contains(&start.elapsed()),
        "{:?}",
        start.elapsed()
    );
}
