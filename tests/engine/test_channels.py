"""Channels between the workers of a real cluster, over each of Dask's protocols."""

import asyncio
from concurrent.futures import ThreadPoolExecutor

import distributed
import pytest

from distfactor.engine.dask_backend import compat
from distfactor.engine.dask_backend.channels import accept_channel, open_channel
from tests.support import LOOPBACK_CLUSTER_OPTIONS, wait_until

TIMEOUT_SECONDS = 60


@pytest.fixture(params=["inproc", "tcp", "tls"])
def channel_ends(request, monkeypatch):
    """The sending end and the receiving end of one channel."""
    options = {"protocol": request.param, "security": request.param == "tls" or None, **LOOPBACK_CLUSTER_OPTIONS}
    if request.param == "inproc":
        monkeypatch.setattr("distributed.comm.inproc.get_ip", lambda: "127.0.0.1")
        del options["host"]
    accepted_channels = []
    is_finished = asyncio.Event()

    async def serve_channel(comm):
        accepted_channels.append(await accept_channel(receiver, comm))
        await is_finished.wait()

    with distributed.LocalCluster(n_workers=2, processes=False, **options) as cluster:
        sender, receiver = cluster.workers.values()
        compat.add_rpc_handler(receiver, "serve", serve_channel)
        ends = [compat.start_on_loop(sender, open_channel(sender, receiver.address, "serve")).result()]
        wait_until(lambda: accepted_channels)
        yield (ends := ends + accepted_channels)
        for end in ends:
            end.close()
        receiver.loop.add_callback(is_finished.set)


def test_frames_arrive_in_order_and_writable(channel_ends, rng):
    sending_end, receiving_end = channel_ends
    expected = [[b"header", rng.bytes(25_000_001), b"", rng.bytes(3)], [b"x"], [rng.bytes(70_000), b"y"]]
    with ThreadPoolExecutor(1) as pool:
        for frames in expected:
            pool.submit(sending_end.send_frames, [*map(memoryview, frames)])
        received = [receiving_end.receive_frames() for _ in expected]
    assert [[*map(bytes, frames)] for frames in received] == expected
    assert not any(frame.readonly for frames in received for frame in frames)


@pytest.mark.parametrize("closed_end_index", [0, 1])
def test_closing_either_end_aborts_a_waiting_receiver(channel_ends, closed_end_index):
    with ThreadPoolExecutor(1) as pool:
        transfer = pool.submit(channel_ends[1].receive_frames)
        wait_until(transfer.running)
        channel_ends[closed_end_index].close()
        assert isinstance(transfer.exception(TIMEOUT_SECONDS), OSError)


@pytest.mark.parametrize("channel_ends", ["tcp", "tls"], indirect=True)
def test_closing_aborts_a_sender_whose_peer_does_not_read(channel_ends):
    sending_end = channel_ends[0]
    with ThreadPoolExecutor(1) as pool:
        transfer = pool.submit(sending_end.send_frames, [memoryview(b"header"), memoryview(bytes(200_000_000))])
        wait_until(transfer.running)
        sending_end.close()
        assert isinstance(transfer.exception(TIMEOUT_SECONDS), OSError)
