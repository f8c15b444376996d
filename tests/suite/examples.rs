use crate::process::Process;
use crate::support::*;

#[tokio::test]
async fn hello_meets_its_clients() {
    let output = Process::start("examples/hello", &[]).finish().await.success();
    assert_says(output, &["\"hello, alpha\"", "\"hello, gamma\"", "met all 3"]);
}

#[tokio::test]
async fn the_echo_client_prints_each_echo() {
    let mut server = Process::start("examples/echo_server", &["localhost:0"]);
    let addr = server.listening().await.to_string();
    let client = Process::start("examples/echo_client", &[&addr, "one", "", "two words"]);
    assert_eq!(client.finish().await.success(), "one\n\ntwo words\n");
}

#[tokio::test]
async fn the_echo_client_explains_a_failure() {
    let ((_socket, refused), (_acceptor, mute)) = (refusing(), listen().await);
    for (addr, cause) in [(refused, "refused"), (mute, "no echo")] {
        let args = [&addr.to_string(), "--timeout", "0.2", "hi"];
        let error = Process::start("examples/echo_client", &args).finish().await.failure(1);
        assert_says(error, &[&addr.to_string(), cause]);
    }
}

#[tokio::test]
async fn the_tracker_hands_out_an_offer_once() {
    let mut tracker = Process::start("examples/tvm_tracker", &["127.0.0.1:0"]);
    let addr = tracker.listening().await.to_string();
    let (put, request) = (r#"[3, "k", [9091, "k:1"], null]"#, r#"[4, "k", "", 1]"#);
    let client = Process::start("peer", &["tvm", &addr, "[1]", put, "[7]", request, "[7]"]);
    let replies = "0\n0\n[\"k:1\"]\n[0,[\"127.0.0.1\",9091,\"k:1\"]]\n[]\n";
    assert_eq!(client.finish().await.success(), replies);
}
