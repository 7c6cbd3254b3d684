"""The emulator in front of a plain echo server. Load can only add time, so only lower bounds are asserted."""

import asyncio
import socket
import time

import pytest

from parts.running import background, emulated, port_of, process
from sqs_bench.emulator import HEADER_BYTES
from sqs_bench.links import Profile


@pytest.fixture
def echo():
    async def repeat(reader, writer):
        while data := await reader.read(65536):
            writer.write(data)
        writer.close()

    with background() as there:
        server = there.call(asyncio.start_server(repeat, "127.0.0.1", 0))
        yield f"http://127.0.0.1:{server.sockets[0].getsockname()[1]}"
        there.loop.call_soon_threadsafe(server.close)


def bounce(connection, data):
    started = time.monotonic()
    connection.sendall(data)
    assert connection.recv(len(data), socket.MSG_WAITALL) == data
    return time.monotonic() - started


def connect(url):
    return socket.create_connection(("127.0.0.1", port_of(url)))


def test_the_command_delays_by_its_preset_and_its_flags(echo):
    arguments = "link", "--to", echo, "--port=0", "--preset=far", "--rtt-ms=240"
    with process("sqs-bench", *arguments, ready=r"on (http\S+)") as link:
        started = time.monotonic()
        with connect(link.url) as connection:
            bounce(connection, b"handshake")
            assert time.monotonic() - started >= 0.47 and bounce(connection, b"x") >= 0.24


@pytest.mark.parametrize("rates", [(400, 1e6), (1e6, 400)])
def test_each_direction_has_its_rate_with_headers_charged(echo, rates):
    with emulated(echo, Profile(0, *rates)) as link, connect(link.url) as connection:
        bounce(connection, b"x")
        before = link.emulator.up.bytes
        bounce(connection, b"x")
        assert link.emulator.up.bytes - before == 1 + HEADER_BYTES
        assert bounce(connection, bytes(14480)) >= 10 * 1500 * 8 / 400_000


def test_jitter_keeps_the_order_a_stall_loses_nothing_and_a_cut_breaks(echo):
    with emulated(echo, Profile(20, 1e6, 1e6, jitter_ms=10)) as link, connect(link.url) as connection:
        bounce(connection, bytes(range(256)) * 200)
        started = time.monotonic()
        link.stall(0.3)
        bounce(connection, b"x")
        assert time.monotonic() - started >= 0.29
        link.cut()
        assert connection.recv(1) == b""


def test_cuts_come_by_themselves(echo):
    with emulated(echo, Profile(0, 1e6, 1e6, cut_every_s=0.05)) as link, connect(link.url) as connection:
        assert connection.recv(1) == b""
