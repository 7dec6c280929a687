//! A client's socket, and each way to learn that the client has left.

use std::io::{self, IoSlice};
use std::pin::Pin;
use std::task::{Context, Poll, ready};
use std::time::Duration;

use rustix::net::sockopt;
use tokio::io::{AsyncRead, AsyncWrite, Interest, ReadBuf};
use tokio::net::TcpStream;

const PROBE_INTERVAL: Duration = Duration::from_secs(10);
/// Linux closes a connection whose client has taken no data and answered no probe for this long.
const MAX_STALL_MILLISECONDS: u32 = 60_000;

/// hyper reads and writes through one copy, while another watches for the client's leaving.
#[derive(Clone, Copy)]
pub struct Socket<'a>(&'a TcpStream);

impl<'a> Socket<'a> {
    pub fn new(stream: &'a TcpStream) -> io::Result<Self> {
        // A streamed token should not wait for the next one.
        stream.set_nodelay(true)?;
        // A client that loses its power or its network sends nothing to say so.
        sockopt::set_socket_keepalive(stream, true)?;
        sockopt::set_tcp_keepidle(stream, PROBE_INTERVAL)?;
        sockopt::set_tcp_keepintvl(stream, PROBE_INTERVAL)?;
        // qemu lacks this option. Probes then still end a connection, only later.
        _ = sockopt::set_tcp_user_timeout(stream, MAX_STALL_MILLISECONDS);
        Ok(Self(stream))
    }

    /// hyper itself does not notice the end while bytes after the request are unread, as a stray line end is.
    pub async fn closed(self) {
        // Urgent data is never asked for, so only the end meets this interest.
        _ = self.0.ready(Interest::PRIORITY).await;
    }
}

/// Makes a call each time that the socket seems ready for it, until it does not block.
fn when_ready<T>(
    mut poll_ready: impl FnMut() -> Poll<io::Result<()>>,
    mut call: impl FnMut() -> io::Result<T>,
) -> Poll<io::Result<T>> {
    loop {
        ready!(poll_ready())?;
        match call() {
            Err(error) if error.kind() == io::ErrorKind::WouldBlock => {}
            result => return Poll::Ready(result),
        }
    }
}

impl AsyncRead for Socket<'_> {
    fn poll_read(self: Pin<&mut Self>, context: &mut Context, buffer: &mut ReadBuf) -> Poll<io::Result<()>> {
        when_ready(|| self.0.poll_read_ready(context), || self.0.try_read_buf(buffer).map(drop))
    }
}

impl AsyncWrite for Socket<'_> {
    fn poll_write(self: Pin<&mut Self>, context: &mut Context, bytes: &[u8]) -> Poll<io::Result<usize>> {
        self.poll_write_vectored(context, &[IoSlice::new(bytes)])
    }

    fn poll_write_vectored(
        self: Pin<&mut Self>,
        context: &mut Context,
        parts: &[IoSlice],
    ) -> Poll<io::Result<usize>> {
        when_ready(|| self.0.poll_write_ready(context), || self.0.try_write_vectored(parts))
    }

    /// hyper then writes a body from where it lies, and not from a copy.
    fn is_write_vectored(&self) -> bool {
        true
    }

    fn poll_flush(self: Pin<&mut Self>, _: &mut Context) -> Poll<io::Result<()>> {
        Poll::Ready(Ok(()))
    }

    fn poll_shutdown(self: Pin<&mut Self>, _: &mut Context) -> Poll<io::Result<()>> {
        Poll::Ready(Ok(rustix::net::shutdown(self.0, rustix::net::Shutdown::Write)?))
    }
}
