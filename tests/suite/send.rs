//! Every public future can be spawned on a multi-threaded runtime. These only have to compile.

#![expect(dead_code)]

use std::future::ready;

use musterpoint::{
    Acceptor, Connector, Framed, Reconnecting, Server, connect, handshake, rendezvous, socket,
    store, testing, transport,
};
use tokio::net::TcpStream;

use crate::support::ms;

fn send(_: impl Send) {}

fn connections(acceptor: Acceptor, stream: TcpStream) {
    send(connect("host:1"));
    send(Connector::new().connect_with("host:1", |stream| ready(Ok(stream))));
    send(Acceptor::bind("host:1"));
    send(acceptor.accept());
    send(Server::new(acceptor).serve(|_, _| ready(Ok(()))));
    send(socket::wait_for_input(&stream, ms(1)));
    #[cfg(unix)]
    send((socket::urgent::send(&stream, 0), socket::urgent::recv(&stream)));

    let mut framed = Framed::new(stream);
    send(framed.send_bytes(""));
    send(framed.feed_bytes(""));
    send(framed.recv_bytes());
    send(framed.recv_slice());
    send(framed.flush());
    send(framed.shutdown());
}

fn handshakes(mut listener: handshake::Listener, requests: [handshake::Request; 2]) {
    let [first, second] = requests;
    send(handshake::connect("host:1", ""));
    send(handshake::connect_over(&Connector::new(), "host:1", |stream| ready(Ok(stream)), ""));
    send(handshake::Listener::bind("host:1"));
    send(listener.next_request());
    send(listener.next_event());
    send((first.accept(""), second.reject(""), listener.close()));
}

fn stores(server: store::Server, client: store::Client) {
    send((store::Server::bind("host:1"), store::Client::connect("host:1")));
    send(store::Client::builder().status("host:1"));
    send(server.failed());
    send(server.shutdown());
    send((client.set("", ""), client.append("", ""), client.multi_set([("", "")]), client.ping()));
    send((client.add("", 1), client.compare_set("", "", ""), client.delete(""), client.get("")));
    send((client.try_get(""), client.multi_get([""]), client.check([""]), client.wait([""])));
    send((client.num_keys(), client.list_keys(), client.barrier("", 1), client.queue_len("")));
    send((client.queue_push("", ""), client.queue_pop(""), client.try_queue_pop("")));
    send((client.register_worker(), client.wait_for_workers(1)));
}

fn groups(
    mut group: rendezvous::Group,
    builder: rendezvous::GroupBuilder,
    peers: rendezvous::Peers,
) {
    send((builder.clone().join("host:1"), builder.host("host:1")));
    send((peers.connect(0), peers.accept()));
    send(group.barrier());
    send(group.all_gather(""));
    send(group.broadcast(0, ""));
    send(group.peers());
    send(group.ring());
    send(group.mesh());
    send(group.failed());
    send(group.watcher().failed());
    send(group.leave());
}

fn services(
    [server, other]: [Server; 2],
    [near, far, third]: [TcpStream; 3],
    mut link: Reconnecting<TcpStream>,
    (tls_connector, tls_acceptor): (transport::TlsConnector, transport::TlsAcceptor),
    (group, client): (rendezvous::Group, store::Client),
) {
    send(Connector::new().connect_with_endpoint("a:1,b:1", |stream, _| ready(Ok(stream))));
    send(link.get());
    send(link.with(async |stream| stream.readable().await));
    send((server.closing().interrupt(ready(())), musterpoint::shutdown_signal()));
    send(server.run(async |_, _, _| anyhow::Ok(())));
    send(other.run_with(async |stream, _| anyhow::Ok(stream), async |_, _, _| anyhow::Ok(())));
    send((tls_connector.connect(near, "host"), tls_acceptor.accept(far)));
    send((group.abort(""), client.closed()));

    let mut typed = Framed::new(socket::IdleTimeout::new(third, ms(1))).json::<u8, u8>();
    send(typed.send_message(&0));
    send(typed.feed_message(&0));
    send(typed.request(&0));
    send(typed.recv_message());
    send(typed.flush());
}

fn any_streams(
    acceptor: Acceptor<musterpoint::AnyStream>,
    client: musterpoint::calls::Client<u8, u8>,
) {
    send((musterpoint::connect_any("unix:a"), Acceptor::bind_any("unix:a"), acceptor.accept()));
    send(Connector::new().connect_any_with("unix:a", |stream, _| ready(Ok(stream))));
    send(client.call(0));
    send(Server::new(acceptor).with_state(1).run(async |stream, _, closing, step: u8| {
        let connection = Framed::new(stream).postcard();
        musterpoint::calls::serve(connection, closing, |number: u8| ready(number + step)).await
    }));
}

fn kit(proxy: testing::Proxy) {
    send((testing::pair(), testing::group(1), proxy.cut()));
}

fn jobs(mut job: rendezvous::Job, round: rendezvous::Round) {
    send(job.next_round());
    send((job.leave(), round.ended(), round));
}

fn registries(
    registry: rendezvous::Registry,
    (entry, mut watch): (rendezvous::Registration, rendezvous::Watch),
    (lock, named): (rendezvous::Lock, rendezvous::NamedEndpoints),
) {
    send((registry.register("", ""), registry.elect("", ""), registry.lock("")));
    send((registry.try_lock(""), registry.lock_within("", ms(1)), musterpoint::connect(&named)));
    send((watch.next(), lock.lost()));
    send((entry.withdraw(), lock.release()));
}
