//! Each feature builds its own framework and no other.

use std::process::Command;

#[test]
fn features_stand_apart() {
    for (feature, expected) in [
        ("http", ""),
        ("provider", "jiff sfv"),
        ("axum", "axum"),
        ("tonic", "tonic"),
        ("actix", "actix-web"),
        ("tower", "axum tonic"),
    ] {
        let mut tree = Command::new(env!("CARGO"));
        tree.args("tree --package penstock --edges normal --prefix none --features".split(' '));
        let output = tree.arg(feature).output().unwrap();
        assert!(output.status.success(), "{output:?}");
        let crates = String::from_utf8(output.stdout).unwrap();
        let is_built = |name: &&str| crates.contains(&format!("\n{name} v"));
        let heavy = [
            "actix-web",
            "axum",
            "jiff",
            "metrics",
            "redis",
            "sfv",
            "tonic",
        ]
        .into_iter();
        assert_eq!(
            heavy.filter(is_built).collect::<Vec<_>>().join(" "),
            expected
        );
    }
}
