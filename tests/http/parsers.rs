//! The address and quota parsers, on arbitrary bytes.

use std::net::{IpAddr, Ipv4Addr, SocketAddr};

use penstock::Quota;
use penstock::http::TrustedProxies;
use proptest::collection::vec;
use proptest::prelude::*;
use proptest::sample::select;
use proptest::test_runner::{Config, RngSeed};

use crate::server::*;

const ADDRESS_WORDS: &[&str] = &[
    ",", ";", "\"", "\\", "=", "for=", "[", "]", ":", "::", "%", ".", " ", "_", "1", "256", "ffff",
    "10.0.0.1", "/", "unknown",
];
const QUOTA_WORDS: &[&str] = &[
    "0",
    "7",
    "10/s",
    "5/min",
    "/",
    ".",
    ",",
    " ",
    "s",
    "ms",
    "days",
    " per ",
    " and ",
    " burst ",
    " queue ",
    " fixed",
    " leaky",
    " aligned",
    "18446744073709551615",
    "é",
];

/// Any bytes, among the words of a grammar so that they get past its first step.
fn noise(words: &'static [&'static str]) -> impl Strategy<Value = Vec<u8>> {
    let word = select(words).prop_map(|word| word.as_bytes().to_vec());
    let piece = prop_oneof![6 => word, 1 => vec(any::<u8>(), 0..4)];
    vec(piece, 0..12).prop_map(|pieces| pieces.concat())
}

/// The same, less the control bytes that no header can hold.
fn header_noise() -> impl Strategy<Value = Vec<u8>> {
    let is_legal = |byte: &u8| !byte.is_ascii_control();
    noise(ADDRESS_WORDS).prop_map(move |bytes| bytes.into_iter().filter(is_legal).collect())
}

/// Whether this header, through one proxy, is charged to `client`.
fn charges(header: &str, line: &[u8], client: IpAddr) -> bool {
    let proxies = TrustedProxies::hops(1).header(header).unwrap();
    let layer = layer("1/s").trusted_proxies(proxies);
    let layer = layer.ipv6_prefix(128).unwrap();
    status_from(&layer, None, &[(header, line)]) == 200
        && layer.limiter().available(&layer.address_key(client)) == 0
}

proptest! {
    #![proptest_config(Config {
        cases: 1_000,
        rng_seed: RngSeed::Fixed(5),
        failure_persistence: None,
        ..Config::default()
    })]

    #[test]
    fn junk_on_the_left_changes_nothing(junk in header_noise(), client: IpAddr, port: u16) {
        for node in [client.to_string(), SocketAddr::new(client, port).to_string()] {
            let line = [&junk, b",".as_slice(), node.as_bytes()].concat();
            prop_assert!(charges(XFF, &line, client));
            let line = [junk.as_slice(), format!(", for=\"{node}\"").as_bytes()].concat();
            prop_assert!(charges("forwarded", &line, client));
        }
    }

    #[test]
    fn junk_on_the_right_never_uncovers_the_left(junk in header_noise()) {
        // Empty entries are no entries.
        prop_assume!(junk.iter().any(|byte| !b", ".contains(byte)));
        let forged = Ipv4Addr::new(192, 0, 2, 1).into();
        let line = [b"192.0.2.1,", junk.as_slice()].concat();
        prop_assert!(!charges(XFF, &line, forged));
        let line = [b"for=192.0.2.1,", junk.as_slice()].concat();
        prop_assert!(!charges("forwarded", &line, forged));
    }

    #[test]
    fn ipv4_is_read_as_the_standard_library_reads_it(
        text in vec(select(&["0", "7", "42", "100", "255", "256", "01", "1000", ""][..]), 3..6),
    ) {
        let text = text.join(".");
        match text.parse::<Ipv4Addr>() {
            Ok(client) => prop_assert!(charges(XFF, text.as_bytes(), client.into())),
            Err(_) => {
                let layer = layer("1/s").trusted_proxies(TrustedProxies::hops(1));
                prop_assert_eq!(status_from(&layer, None, &[(XFF, text.as_bytes())]), 500);
            }
        }
    }

    #[test]
    fn a_bad_range_is_an_error(bytes in noise(ADDRESS_WORDS)) {
        if let Err(error) = TrustedProxies::ranges([String::from_utf8_lossy(&bytes)]) {
            prop_assert!(error.to_string().contains("CIDR"));
        }
    }

    #[test]
    fn a_quota_prints_as_it_parses_or_is_an_error(
        start in select(&["", "10/s", "3/"][..]),
        bytes in noise(QUOTA_WORDS),
    ) {
        match format!("{start}{}", String::from_utf8_lossy(&bytes)).parse::<Quota>() {
            Ok(quota) => prop_assert_eq!(quota.to_string().parse(), Ok(quota)),
            Err(error) => prop_assert!(!error.to_string().is_empty()),
        }
    }
}
