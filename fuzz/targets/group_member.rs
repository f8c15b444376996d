#![no_main]

//! Whatever a member makes of a store's messages can be used, and shown on a terminal.

use std::time::{Duration, Instant};

use musterpoint_proto::group::member::{Member, MemberEvent};
use musterpoint_proto::group::message::{Collective, Join, MAX_GROUP_SIZE};
use musterpoint_proto::wire::Limits;
use musterpoint_proto::wire::Process;

libfuzzer_sys::fuzz_target!(|input: (u8, Vec<&[u8]>)| {
    let (size, now) = (usize::from(input.0) + 1, Instant::now());
    let join = Join {
        group: "job",
        size,
        rank: None,
        card: b"",
        process: Process { host: String::new(), pid: 0 },
        hosts_store: false,
        silence: Duration::ZERO,
        window: 0,
    };
    let mut member = Member::join(Limits::PYTORCH, join, true, now, now).unwrap();
    member.ask_if_open();
    for field in input.1 {
        if member.handle_input(field.to_vec().into(), now).is_err() {
            return;
        }
        while let Some(event) = member.poll_output() {
            let shown = match event {
                MemberEvent::Completed(gathered) => {
                    assert!(
                        member.assignment().is_some_and(|own| gathered.get(own.rank).is_some())
                    );
                    assert_eq!(gathered.iter().count(), size);
                    member.contribute(Collective::AllGather, &[0; 60_000], now, now).unwrap();
                    continue;
                }
                MemberEvent::Progress(attendance) => {
                    assert!(attendance.absent().len() <= MAX_GROUP_SIZE);
                    format!("{attendance} {}", attendance.present())
                }
                MemberEvent::Failed(failure) => failure.to_string(),
                _ => continue,
            };
            assert!(!shown.contains(char::is_control));
        }
    }
});
