//! etcd's address, and members that fail. `tests/faults` has the real etcd.

use musterpoint::rendezvous::{ErrorKind, Etcd, Job};
use musterpoint::store::Server;
use musterpoint::testing::SilentPeer;

use crate::process::{Process, command};
use crate::raw::serve;
use crate::support::*;

#[test]
fn an_address_is_read_as_people_type_it() {
    for (text, clean) in [
        ("etcd://a", "etcd://a:2379"),
        (" ETCD://a:1 , b:2,\n", "etcd://a:1,b:2"),
        ("etcd://a:1,etcd://b", "etcd://a:1,b:2379"),
        ("etcd://[::1]:1,[::2]/", "etcd://[::1]:1,[::2]:2379"),
        ("\u{feff}'etcd://a:1'", "etcd://a:1"),
        ("etcd://a/team/one/", "etcd://a:2379/team/one"),
        ("etcd://me:p@ss/w,o:rd@a", "etcd://a:2379"),
    ] {
        let etcd: Etcd = text.parse().unwrap();
        assert_eq!(
            [etcd.to_string(), format!("{etcd:?}")],
            [clean.into(), format!("Etcd({clean})")]
        );
    }
    for (text, cause) in [
        ("a:2379", "begins with etcd://"),
        ("etcd://", "empty"),
        ("etcd://https://a:2379", "no other scheme"),
        ("etcd://a:0", "server's own port"),
        ("etcd://a:99999", "99999"),
        ("etcd://secret@a", "USER:PASSWORD"),
        ("etcd://me:secret@a:b:c", "a:b:c"),
    ] {
        let error = text.parse::<Etcd>().unwrap_err();
        assert_eq!(error.kind(), ErrorKind::InvalidInput);
        assert!(!format!("{error} {error:?}").contains("secret"));
        assert_says(error, &[cause]);
    }
}

#[tokio::test]
async fn no_round_starts_without_etcd_and_the_error_has_each_members_result() {
    let (closed, silent, other) =
        (ReservedPort::new(), SilentPeer::frozen(), serve(Server::builder()).await);
    let members = [closed.addr(), silent.addr(), other.local_addr()];
    let etcd: Etcd =
        format!("etcd://{},{},{}", members[0], members[1], members[2]).parse().unwrap();
    let job = Job::builder("job", 1..=1).silence_timeout(ms(100)).timeout(ms(2500));
    let mut job = job.join_etcd(etcd.clone()).unwrap();
    let (round, listed) = tokio::join!(job.next_round(), etcd.coordinators(ms(1500)));
    for (error, kind) in
        [(round.unwrap_err(), ErrorKind::TimedOut), (listed.unwrap_err(), ErrorKind::Store)]
    {
        assert_eq!(error.kind(), kind);
        let [closed, silent, other] = members.map(|member| format!("{member}: "));
        assert_says(error, &[&(closed + "Connection refused"), &(silent + "no answer"), &other]);
    }
}

#[tokio::test]
async fn the_command_shows_no_password() {
    let port = ReservedPort::new();
    let good = format!("etcd://me:secret@{}", port.addr());
    for store in [&good, "etcd://me:secret@a:b:c", "ectd://me:secret@a", "me:secret@a:1"] {
        for line in ["status --timeout 100ms", "stacks --timeout 100ms", "kv get key"] {
            let flag = format!("{line} --store {store}");
            for (line, variable) in [(flag.as_str(), ""), (line, store)] {
                let mut command = command("musterpoint", &Vec::from_iter(line.split(' ')));
                command.envs([("RUST_LOG", "trace"), ("MUSTERPOINT_STORE", variable)]);
                let finished = Process::spawn(&mut command).finish().await;
                assert!(finished.stderr.contains("error: "), "{finished:?}");
                assert!(!format!("{finished:?}").contains("secret"), "{finished:?}");
            }
        }
    }
}
