"""One-way channels between workers, with blocking calls. Each is a Dask connection, so it has Dask's TLS settings.

An established TCP connection is detached from the event loop. The loop would run Python code for each chunk that the
kernel delivers, and would limit all transfers of a worker to one core.
"""

import socket
import ssl
import threading
from collections.abc import Sequence
from concurrent.futures import CancelledError
from contextlib import suppress
from typing import Any, Protocol

import numpy as np

from ...kernels.buffers import empty
from . import compat

_FRAME_SIZE_DTYPE = np.dtype("<u8")
_MAX_CHUNK_BYTES = 1 << 30  # OpenSSL rejects buffers of 2 GiB or more


class Channel(Protocol):
    """One end of a channel. Transfers raise `OSError` once either end is closed, and must not run on the event loop."""

    def send_frames(self, frames: Sequence[memoryview]) -> None:
        """Send the byte buffers `frames` as one message, and wait until their memory is no longer needed."""

    def receive_frames(self) -> list[memoryview]:
        """Wait for the next message, and return its frames as writable buffers."""

    def close(self) -> None:
        """Close the channel, and abort its transfers."""


async def open_channel(worker: Any, address: str, handler_name: str, **arguments: Any) -> Channel | None:
    """Connect `worker` to the handler `handler_name` at `address`. Return None unless that calls `accept_channel`."""
    comm = await compat.connect_to_handler(worker, address, handler_name, **arguments)
    return None if comm is None else _create_channel(worker, comm)


async def accept_channel(worker: Any, comm: Any) -> Channel:
    """Return the receiving end of `comm`, a handler's connection. The handler must not return before it is closed."""
    await compat.accept_connection(comm)
    return _create_channel(worker, comm)


def _create_channel(worker: Any, comm: Any) -> Channel:
    connection = compat.detach_socket(comm)
    return _EventLoopChannel(worker, comm) if connection is None else _SocketChannel(connection)


class _SocketChannel:
    """A channel on the blocking socket `connection`."""

    def __init__(self, connection: socket.socket) -> None:
        self._connection = connection
        self._receive_flags = 0 if isinstance(connection, ssl.SSLSocket) else socket.MSG_WAITALL
        self._transfer_lock = threading.Lock()
        self._close_lock = threading.Lock()

    def send_frames(self, frames: Sequence[memoryview]) -> None:
        sizes = np.array([len(frames), *map(len, frames)], _FRAME_SIZE_DTYPE)
        with self._transfer_lock:
            for frame in (memoryview(sizes.tobytes() + frames[0]), *frames[1:]):
                for start in range(0, len(frame), _MAX_CHUNK_BYTES):
                    self._connection.sendall(frame[start : start + _MAX_CHUNK_BYTES])

    def receive_frames(self) -> list[memoryview]:
        with self._transfer_lock:
            return [*map(self._receive_bytes, self._receive_sizes(*self._receive_sizes(1)))]

    def close(self) -> None:
        with self._close_lock:
            # The descriptor could be reused while a transfer still has it, so that transfer is ended first.
            with suppress(OSError):
                socket.socket.shutdown(self._connection, socket.SHUT_RDWR)  # the override would disable encryption
            with self._transfer_lock:
                self._connection.close()

    def _receive_sizes(self, count: int) -> list[int]:
        return np.frombuffer(self._receive_bytes(count * _FRAME_SIZE_DTYPE.itemsize), _FRAME_SIZE_DTYPE).tolist()

    def _receive_bytes(self, byte_count: int) -> memoryview:
        """Receive exactly `byte_count` bytes into an aligned buffer."""
        buffer = remainder = empty(byte_count, np.uint8).data
        while remainder:
            received_count = self._connection.recv_into(
                remainder, min(len(remainder), _MAX_CHUNK_BYTES), self._receive_flags
            )
            if not received_count:
                raise ConnectionAbortedError(f"The channel closed with {len(remainder)} of {byte_count} bytes unread.")
            remainder = remainder[received_count:]
        return buffer


class _EventLoopChannel:
    """A channel on a connection `comm` that has no socket of its own, such as one within a process."""

    def __init__(self, worker: Any, comm: Any) -> None:
        self._worker = worker
        self._comm = comm
        self._transfer_lock = threading.Lock()
        self._transfer: Any = None
        self._is_closed = False

    def send_frames(self, frames: Sequence[memoryview]) -> None:
        self._run_transfer(self._comm.write([bytes(frame) for frame in frames]))

    def receive_frames(self) -> list[memoryview]:
        return [memoryview(bytearray(frame)) for frame in self._run_transfer(self._comm.read())]

    def close(self) -> None:
        self._is_closed = True
        if self._transfer:
            self._transfer.cancel()
        compat.abort_connection(self._worker, self._comm)

    def _run_transfer(self, coroutine: Any) -> Any:
        """Return the result of `coroutine`, which runs on the worker's event loop."""
        with self._transfer_lock:
            self._transfer = compat.start_on_loop(self._worker, coroutine)
            if self._is_closed:
                self._transfer.cancel()
            try:
                return self._transfer.result()
            except CancelledError:
                raise ConnectionAbortedError("The channel is closed.") from None
