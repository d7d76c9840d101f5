"""What the services count on ZeroMQ to do, and which is not its default."""

import shutil
from pathlib import Path

import pytest
import zmq

from tokenmill_protocol import sockets
from tokenmill_protocol.socket_files import UnusableFolder, keep_bound, socket_folder

PATIENCE = 60_000


@pytest.fixture
def context():
    with zmq.Context() as made:
        made.rcvtimeo = made.sndtimeo = PATIENCE
        yield made


@pytest.fixture
def local_pair(context, monkeypatch, tmp_path):
    monkeypatch.setattr(sockets, "_MAX_MESSAGE_BYTES", 1000)
    deep = tmp_path / ("d" * 120)  # More than the path of a socket can hold.
    deep.mkdir()
    monkeypatch.setattr("tempfile.tempdir", str(deep))
    with (
        socket_folder() as folder,
        sockets.bind_router(context, f"ipc://{folder}/workers") as router,
        sockets.connect_dealer(context, f"ipc://{folder}/workers") as dealer,
    ):
        dealer.send(b"")
        yield router, router.recv_multipart()[0], dealer


def test_local_services_can_exchange_messages_of_any_size(local_pair):
    router, route, dealer = local_pair
    dealer.send(bytes(2000))
    assert router.recv_multipart() == [route, bytes(2000)]
    assert sockets.send_to(router, route, bytes(2000))
    assert dealer.recv() == bytes(2000)


def test_nothing_is_lost_while_a_peer_does_not_read(local_pair):
    router, route, dealer = local_pair
    frames = [b"%500d" % number for number in range(5000)]
    assert all(sockets.send_to(router, route, frame) for frame in frames)
    assert [dealer.recv() for _ in frames] == frames
    assert not sockets.send_to(router, b"nobody", b"")


def test_on_the_network_a_message_over_the_limit_ends_its_connection(context, monkeypatch):
    monkeypatch.setattr(sockets, "_MAX_MESSAGE_BYTES", 1000)
    with (
        sockets.bind_router(context, "tcp://127.0.0.1:*") as router,
        sockets.monitor(router, zmq.EVENT_DISCONNECTED) as hang_ups,
        sockets.connect_dealer(context, router.last_endpoint.decode()) as dealer,
    ):
        dealer.send(bytes(2000))
        assert hang_ups.recv_multipart()
        assert not list(sockets.receive_waiting(router))


def test_a_socket_whose_file_was_removed_keeps_its_peers_and_takes_new_ones(context, local_pair):
    router, route, dealer = local_pair
    address = router.last_endpoint.decode()
    shutil.rmtree(Path(address.removeprefix("ipc://")).parent)
    keep_bound(router, address)
    assert sockets.send_to(router, route, b"old") and dealer.recv() == b"old"
    with sockets.connect_dealer(context, address) as newcomer:
        newcomer.send(b"new")
        assert router.recv_multipart()[1] == b"new"


@pytest.mark.parametrize("fault", ["open to others", "a link", "another user's"])
def test_a_folder_that_is_not_private_gets_no_socket(context, monkeypatch, fault):
    with socket_folder() as parent:
        folder = Path(parent, "sockets")
        if fault == "a link":
            folder.symlink_to(parent)
        else:
            folder.mkdir()
            folder.chmod(0o755 if fault == "open to others" else 0o700)
        if fault == "another user's":
            monkeypatch.setattr("os.geteuid", lambda: folder.stat().st_uid + 1)
        with pytest.raises(UnusableFolder, match="private to this user"):
            sockets.bind_router(context, f"ipc://{folder}/0")
