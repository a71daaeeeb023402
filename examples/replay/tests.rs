//! Small files with known results.

use std::io::{self, Read};
use std::time::Duration;

use clap::Parser;

use crate::Arguments;
use crate::input::Progress;
use crate::report::Report;

/// The notes and the report for a command line, whose words are split at commas.
fn replay(command: &str, file: impl Read, window: usize) -> Result<String, String> {
    let arguments = Arguments::parse_from(format!("replay,{command},-").split(','));
    let mut report = Report::new(arguments.quotas_and_file()?.0).unwrap();
    report.replay(file, &arguments.columns, window)?;
    Ok(report.notes().join("\n") + "\n" + &report.text(false))
}

fn small(command: &str, file: &str) -> Result<String, String> {
    replay(command, file.as_bytes(), 100)
}

#[test]
fn every_form_of_the_same_traffic_gives_the_same_result() {
    // One client calls at 0, 1 and 2 s, and another at 1 s. Only the call at 1 s is denied.
    for file in [
        "micros,key,cost\n0,::1,1\n1000000,::1,1\n1000000,b,1E+00\n2000000,::1,1\n",
        "0,::1\n1000000,::1\n1000000,b\n2000000,::1",
        "\u{feff}Traffic\r\n\r\nKey;Time (ms)\r\n::1;2000\r\n;\r\n::1;0\r\n b ;1 000\r\n::1;1000\r\n",
        "ts\tuser\tstatus\r1799999999.5\t::1\t200\r1800000000,5\t::1\t429\r1800000001\tb\t200\r1800000001.5\t::1\t200\r",
        "1800000000000,::1\n1800000001000,::1\n1800000001000,b\n1800000002000,::1\n",
        "time,ip\n1800000000000000000,::1\n1800000001000000,::1\ntime,ip\n1800000001,b\n1800000002000,::1\n",
        "@timestamp,client_ip,note\n2027-03-14T09:00:00Z,::1,\"two\nlines\"\n2027-03-14T10:00:01+01:00,::1,\n\
         2027-03-14 09:00:01,b,\n2027-03-14 09:00:02.000 UTC,::1,\n",
        "::1 - - [14/Mar/2027:09:00:02 +0000] \"GET / HTTP/1.1\" 200 5\n\n\
         ::1 - a [b] c [14/Mar/2027:01:00:00 -0800] \"GET /a,b HTTP/1.1\" 200 5 \"-\" \"time,key\"\n\
         b - - [2027-03-14T09:00:01+00:00] \"\\x16\\x03\" 400 0\n\
         example.com:443 ::1 - - [14/Mar/2027:09:00:01 +0000] \"-\" 408 -",
        // nginx, to the second and to the millisecond.
        r#"{"time_local":"14/Mar/2027:09:00:00 +0000","remote_addr":"::1","user":""}
           {"time_local":"14/Mar/2027:10:00:01 +0100","remote_addr":"::1","user":"-"}

           {"time_local":"14/Mar/2027:09:00:01 +0000","remote_addr":"b"}
           {"remote_addr":"::1","time_local":"14/Mar/2027:09:00:02 +0000"}"#,
        r#"{"msec":"1800000000.900","time_iso8601":"2027-01-15T08:00:00+00:00","remote_addr":"::1"}
           {"msec":"1800000002.899","time_iso8601":"2027-01-15T08:00:02+00:00","remote_addr":"::1"}
           {"msec":"1800000002.899","time_iso8601":"2027-01-15T08:00:02+00:00","remote_addr":"b"}
           {"msec":"1800000002.900","time_iso8601":"2027-01-15T08:00:02+00:00","remote_addr":"::1"}"#,
        // Caddy, among its own messages.
        r#"{"level":"info","ts":1799999990.5,"msg":"serving initial configuration"}
           {"level":"info","ts":1800000000.12,"logger":"http.log.access","request":{"remote_ip":"p","client_ip":"::1"},"user_id":"u"}
           {"level":"error","ts":1800000001.1,"logger":"http.log.error","request":{"remote_ip":"p","client_ip":"::1"}}
           {"level":"error","ts":1800000001.1,"logger":"http.log.access","request":{"remote_ip":"p","client_ip":"::1"},"user_id":""}
           {"level":"info","ts":1800000001,"logger":"http.log.access","request":{"remote_ip":"p","client_ip":"b"},"user_id":""}
           {"level":"info","ts":1800000002.12,"logger":"http.log.access","request":{"remote_ip":"p","client_ip":"::1"},"user_id":""}"#,
        // Traefik, whose `time` is when the request ended.
        r#"{"ClientAddr":"[::1]:1","ClientHost":"::1","StartUTC":"2027-03-14T09:00:00.5Z","time":"2027-03-14T09:00:09Z"}
           {"ClientAddr":"[::1]:2","ClientHost":"::1","StartUTC":"2027-03-14T09:00:01.5Z","time":"2027-03-14T09:00:09Z"}
           {"ClientAddr":"b:3","ClientHost":"b","StartUTC":"2027-03-14T09:00:01.5Z","time":"2027-03-14T09:00:09Z"}
           {"ClientAddr":"[::1]:4","ClientHost":"::1","StartUTC":"2027-03-14T09:00:02.5Z","time":"2027-03-14T09:00:09Z"}"#,
    ] {
        let expected = "traffic:  4 calls from 2 keys\n\nquota:    1/2s\nadmitted: 3 calls, 3 tokens\n\
                        denied:   1 calls, 1 tokens\nkeys ever denied: 1\n        1  ::1\n";
        let report = small("1/2s", file).unwrap();
        assert!(report.ends_with(expected), "{file}\n{report}");
    }
}

#[test]
fn quotas_are_compared_with_the_first() {
    let file = "at,who,size\n2027-03-14T23:59:59Z,a,4\n2027-03-15T00:00:00Z,a,3\n";
    let command = "--time-column,at,--key-column,Who,--cost-column,size,--against,3/day,5/day,5/day fixed aligned";
    let report = small(command, file).unwrap();
    let lines = report.lines().filter(|line| line.starts_with('a'));
    assert!(
        lines.eq([
            "admitted: 1 calls, 4 tokens",
            "admitted: 2 calls, 7 tokens",
            "against `5/day`: admits 1 calls that it denies, denies 0 that it admits",
            "admitted: 1 calls, 3 tokens",
            "against `5/day`: admits 1 calls that it denies, denies 1 that it admits",
        ]),
        "{report}"
    );
}

#[test]
fn options_go_anywhere() {
    for command in [
        "replay --time --against 3/h 1/h 2/h FILE",
        "replay 1/h --time 2/h --against 3/h FILE",
        "replay 1/h 2/h FILE --against 3/h --time",
    ] {
        let arguments = Arguments::parse_from(command.split(' '));
        let (quotas, file) = arguments.quotas_and_file().unwrap();
        assert_eq!(quotas, ["1/h", "2/h", "3/h"].map(|q| q.parse().unwrap()));
        assert!(file.as_os_str() == "FILE" && arguments.time);
    }
    for (command, expected) in [
        ("replay 1/h", "then a file"),
        ("replay a 1/h", "comes last"),
    ] {
        let arguments = Arguments::parse_from(command.split(' '));
        assert!(arguments.quotas_and_file().unwrap_err().contains(expected));
    }
}

#[test]
fn the_client_is_found_whatever_comes_before_it() {
    let twice = |start| format!("{start} [14/Mar/2027:09:26:53 +0000] \"GET /\" 200 5\n").repeat(2);
    for (options, start, client) in [
        ("", "shop.example 192.0.2.7 - -", "192.0.2.7"),
        ("", "shop.example - 192.0.2.7 - -", "192.0.2.7"),
        ("", "shop.example 443 \"192.0.2.7\" - -", "192.0.2.7"),
        ("", "127.0.1.1:80 192.0.2.7 - -", "192.0.2.7"),
        ("", "Mar 14 09:26:53 web1 nginx: 192.0.2.7 - -", "192.0.2.7"),
        ("", "web-1  | 192.0.2.7:5120 - -", "192.0.2.7"),
        ("", "[2001:db8::7]:5120 - -", "2001:db8::7"),
        ("", "192.0.2.7 192.0.2.7 - 198.51.100.1", "192.0.2.7"),
        ("", "shop.example:443 laptop.example - -", "laptop.example"),
        (",--key-column,2", "10.0.0.1 192.0.2.7 - -", "192.0.2.7"),
        (",--key-column,1", "192.0.2.7, 10.0.0.1 - -", "192.0.2.7"),
    ] {
        let report = small(&format!("1/h{options}"), &twice(start)).unwrap();
        assert!(report.ends_with(&format!("1  {client}\n")), "{report}");
    }
    for start in ["10.0.0.1 192.0.2.7 - -", "a 192.0.2.7,10.0.0.1 - -"] {
        let error = small("1/h", &twice(start)).unwrap_err();
        assert!(error.starts_with("line 1: there are several addresses"));
    }
}

#[test]
fn one_bucket_needs_no_key() {
    let entry = |start| format!("{start} - - [14/Mar/2027:09:00:02 +0000] \"GET /\" 200 5\n");
    for (file, tokens) in [
        ("time,tokens\n1,3\n2,4\n", 3),
        ("Date\ntime;tokens\n1;3\n2;4\n", 3),
        ("time,user,tokens\n1,a,3\n2,,4\n", 3),
        ("1,a,3\n2,b,4\n", 3),
        ("{\"ts\":1,\"cost\":3}\n{\"ts\":2,\"cost\":4}", 3),
        ("time\n1\n2\n", 2),
        ("1\n2\n", 2),
        (&(entry("::1 ::2") + &entry("b")), 2),
    ] {
        let report = small("5/h,--one-bucket", file).unwrap();
        let is_one = report.contains("2 calls from 1 keys");
        let admitted = format!(" calls, {tokens} tokens\ndenied");
        assert!(is_one && report.contains(&admitted), "{file}\n{report}");
    }
    let error = small("5/h", "time,tokens\n1,3\n").unwrap_err();
    assert!(error.contains("--one-bucket"), "{error}");
    let error = small("5/h,--one-bucket", "1,3\n").unwrap_err();
    assert!(error.contains("a key or a cost"), "{error}");
}

#[test]
fn json_fields_are_named_as_columns_are() {
    let line = r#"{"at":1,"request":{"headers":{"X-Api-Key":["k"]}},"usage":{"total":3}}"#;
    let names = "--time-column,at,--key-column,request.headers.x-api-key,--cost-column,usage.total";
    let report = small(&format!("5/h,{names}"), &format!("{line}\n{line}")).unwrap();
    let expected = "denied:   1 calls, 3 tokens\nkeys ever denied: 1\n        1  k\n";
    assert!(report.ends_with(expected), "{report}");
}

#[test]
fn a_bad_line_is_named() {
    let entry = "::1 - - [14/Mar/2027:09:00:02 +0000] \"GET /\" 200 5\n";
    for (file, expected) in [
        (
            "title\nmicros,key\n1,\"a\nb\"\n\n\nsoon,a\n",
            "line 7: the time is \"soon\"",
        ),
        (
            "time,key\r\n1,a\r\n\r\n2,\r\n",
            "line 4: the key is missing",
        ),
        ("time,key\n1,a,b", "line 2: expected 2 fields, found 3"),
        ("time,key,cost\n1,a,-1", "line 2: the cost is \"-1\""),
        (
            "time,key\n1,a\n2,\"b\n3,c\n",
            "line 3: a quote is left open",
        ),
        ("time,key\n1,a\n2,\"b\n3,c", "line 3: a quote is left open"),
        (
            "time,key\n03/04/2027 09:00,a",
            "line 2: the time is \"03/04/2027 09:00\"",
        ),
        (
            "date,key\n2027-03-04,a",
            "line 2: the time is \"2027-03-04\"",
        ),
        ("time,key\n1969-03-04T00:00Z,a", "from 1970"),
        ("time,key\n99999999999,a", "to 2554"),
        ("time,key\n1.8E+09,a", "exponent"),
        ("micros,key\n52.000,a", "thousands"),
        ("time;key\n1,500;a", "thousands"),
        ("\nwhen,who\n1,a", "line 2: found \"when,who\""),
        (&format!("{entry}\n::1 - - [14/Mar"), "line 3: found"),
        (&format!("junk\n{entry}"), "line 1: found \"junk\""),
        (
            &format!("{entry}{}", entry.replace("14/Mar", "30/Feb")),
            "line 2: the time is",
        ),
        ("\u{1f}\0\0", "compressed"),
        (" \n", "empty"),
        ("[{\"ts\":1,\"ip\":1}]", "a JSON list"),
        ("{\"ts\":1,\"ip\":1}\n{\"ts\":2,", "line 2: found"),
        (
            "{\"ts\":1,\"ip\":1}\n{\"ts\":2}",
            "line 2: the key is missing",
        ),
        (
            "{\"ts\":1,\"ip\":1}\n{\"ts\":2,\"ip\":1,\"cost\":2}",
            "line 1: the cost is missing",
        ),
        ("{\"when\":1,\"ip\":1}", "--time-column"),
    ] {
        let error = small("1/s", file).unwrap_err();
        assert!(error.contains(expected), "{file}\n{error}");
    }
    assert!(
        small("--cost-column,size,1/s", "time,key\n")
            .unwrap_err()
            .contains("no column \"size\"")
    );
    assert!(
        small("--key-column,user,1/s", entry)
            .unwrap_err()
            .contains("no columns")
    );
    for (start, line) in [(entry, "line 2"), ("time,key\n1,a\n2,\"", "line 3")] {
        let long = start.as_bytes().chain(io::repeat(b'x').take(4 << 20));
        let error = replay("1/s", long, 100).unwrap_err();
        assert!(
            error.starts_with(line) && error.contains("1 MiB"),
            "{error}"
        );
    }
}

#[test]
fn calls_are_sorted_within_the_window_and_reported_past_it() {
    let file = |times: &[u64]| {
        times.iter().fold("time,key\n".to_owned(), |file, time| {
            file + &format!("{time},a\n")
        })
    };
    let mut times: Vec<_> = (0..2_000).collect();
    times.chunks_mut(99).for_each(<[_]>::reverse);
    let report = small("1/s", &file(&times)).unwrap();
    assert!(
        report.contains("admitted: 2000 calls") && !report.contains("out of order"),
        "{report}"
    );

    times.push(5);
    let report = small("1/s", &file(&times)).unwrap();
    assert!(
        report.contains("1 calls were too far out of order to sort, from line 2002"),
        "{report}"
    );

    times.reverse();
    assert!(
        small("1/s", &file(&times))
            .unwrap_err()
            .contains("sort the file")
    );
}

#[test]
fn progress_gives_the_share_that_is_read() {
    let mut shown = Vec::new();
    let mut progress = Progress::new(io::repeat(0), 4_000_000, &mut shown, Duration::ZERO);
    progress.read_exact(&mut vec![0; 3_000_000]).unwrap();
    drop(progress);
    assert_eq!(shown, b"read 3 MB (75%)\n");
}
