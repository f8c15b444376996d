#![no_main]

use std::future::pending;

use futures::FutureExt;
use futures::future::join_all;
use musterpoint::{Framed, calls};
use tokio::io::{join, sink};

// Each side gets any frames and then the end of the stream, and must come to an end.
libfuzzer_sys::fuzz_target!(|input: (bool, Vec<(u8, u8, Vec<u8>)>)| {
    let (is_server, messages) = input;
    let mut wire = Framed::new(Vec::new());
    for (kind, id, rest) in messages {
        let frame =
            [&[if kind == 200 { kind } else { kind % 7 }][..], &u64::from(id).to_le_bytes(), &rest]
                .concat();
        let cut = if kind > 250 { usize::from(id) } else { usize::MAX };
        wire.send_bytes(&frame[..frame.len().min(cut)]).now_or_never().unwrap().unwrap();
    }
    let wire = std::io::Cursor::new(wire.into_parts().0);

    let runtime = tokio::runtime::Builder::new_current_thread().enable_time().build().unwrap();
    runtime.block_on(async {
        if is_server {
            let connection = Framed::new(join(wire, sink())).postcard();
            let handler = async |text: String| {
                tokio::task::yield_now().await;
                text
            };
            let responder = calls::Responder::new().max_in_flight(2).max_in_flight_bytes(8);
            _ = responder.serve(connection, pending(), handler).await;
        } else {
            let (near, mut far) = tokio::io::duplex(1 << 10);
            let client = calls::Client::<u8, String>::new(Framed::new(near).postcard());
            let answering = async move {
                tokio::task::yield_now().await;
                _ = tokio::io::copy(&mut { wire }, &mut far).await;
            };
            let calling = join_all((0..4).map(|number| client.call(number)));
            for error in futures::future::join(calling, answering)
                .await
                .0
                .into_iter()
                .filter_map(Result::err)
            {
                assert!(error.kind() != calls::ErrorKind::TimedOut);
                assert!(
                    !error.to_string().contains(char::is_control)
                        && !error.to_string().contains("its task panicked")
                );
            }
        }
    });
});
