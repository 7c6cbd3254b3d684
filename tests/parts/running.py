"""Real servers on loopback, on a thread or in a process, and ways to wait on them."""

import asyncio
import json
import os
import re
import subprocess
import sys
import threading
import time
import urllib.error
import urllib.request
from contextlib import AsyncExitStack, contextmanager
from pathlib import Path
from types import SimpleNamespace

import psutil
from prometheus_client.parser import text_string_to_metric_families

from cloud_verifier.serving.limits import Limits
from cloud_verifier.serving.server import Verifier
from sqs_bench.emulator import Emulator
from sqs_bench.links import Profile
from sqs_core.plumbing.web.keys import Keys
from sqs_core.plumbing.web.listening import listening

ROOT = Path(__file__).parents[2]
PATIENCE = 120  # Only a hang takes this long.


def program(name):
    return str(Path(sys.executable).parent / name)


def run(name, *arguments, input=None, env=None, cwd=None, timeout=900):
    done = subprocess.run(
        [program(name), *map(str, arguments)],
        input=input or b"",
        capture_output=True,
        env=os.environ | (env or {}),
        cwd=cwd,
        timeout=timeout,
    )
    return SimpleNamespace(code=done.returncode, out=done.stdout.decode(), err=done.stderr.decode())


def succeeded(done):
    assert done.code == 0, done.err
    return done.out


def refused(done, *words):
    """One line, with a non-zero status and no traceback."""
    errors = [line for line in done.err.splitlines() if line.startswith("error: ")]
    assert done.code != 0 and "Traceback" not in done.err and errors == done.err.splitlines()[-1:], done.err
    assert all(word in errors[0] for word in words), errors[0]


def until(condition):
    deadline = time.monotonic() + PATIENCE
    while not (value := condition()):
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.01)
    return value


def descendants(pid, word):
    """The live ones with `word` in their command line. Any may end while it is being read."""
    family = psutil.Process(pid).children(recursive=True)
    everyone = psutil.process_iter(["cmdline"], ad_value=[])
    return {each for each in everyone if each in family and word in " ".join(each.info["cmdline"])}


def fetch(url, body=None, headers=None, context=None, method=None):
    data = body if isinstance(body, bytes | None) else json.dumps(body).encode()
    request = urllib.request.Request(url, data, headers or {}, method=method)
    try:
        response = urllib.request.urlopen(request, context=context, timeout=PATIENCE)
    except urllib.error.HTTPError as error:
        response = error
    with response:
        return SimpleNamespace(status=response.status, text=response.read().decode(), headers=response.headers)


def metric(url, name, headers=None, **labels):
    families = text_string_to_metric_families(fetch(f"{url}/metrics", headers=headers).text)
    samples = (sample for family in families for sample in family.samples)
    return sum(sample.value for sample in samples if sample.name == name and labels.items() <= sample.labels.items())


@contextmanager
def background():
    """An event loop on a thread. `call` runs a coroutine there, and `stack` unwinds there at the end."""
    loop, stack = asyncio.new_event_loop(), AsyncExitStack()
    thread = threading.Thread(target=loop.run_forever, daemon=True)
    thread.start()

    def call(coroutine):
        return asyncio.run_coroutine_threadsafe(coroutine, loop).result(PATIENCE)

    try:
        yield SimpleNamespace(call=call, stack=stack, loop=loop)
    finally:
        call(stack.aclose())
        loop.call_soon_threadsafe(loop.stop)
        thread.join()
        loop.close()


@contextmanager
def serving(backend, keys=(), tls=None, port=0, no_auth=False, make_draft=lambda _: None, **limits):
    """A verifier on a thread. Yields its URL."""
    with background() as there:

        async def start():
            verifier = Verifier(Limits(**limits), Keys(keys), no_auth)
            url = await there.stack.enter_async_context(listening(verifier.app, "127.0.0.1", port, tls))
            await verifier.load(lambda: backend, make_draft)
            there.stack.push_async_callback(verifier.stop)
            return url

        yield there.call(start())


@contextmanager
def emulated(url, profile=None):
    """An emulated link in front of `url`. Its `cut` and `stall` may be called from the test's thread."""
    with background() as there:
        link = Emulator("127.0.0.1", port_of(url), profile or Profile(0, 1e6, 1e6))
        there.call(link.start())
        there.stack.push_async_callback(link.close)

        async def cut():
            link.cut()

        yield SimpleNamespace(url=link.url, cut=lambda: there.call(cut()), stall=link.stall, emulator=link)


def port_of(url):
    return int(re.search(r":(\d+)", url)[1])


@contextmanager
def process(name, *arguments, ready, env=None, cwd=None):
    """A command that serves. `ready` is a pattern whose group is the URL, in a line of its standard error."""
    child = subprocess.Popen(
        [program(name), *map(str, arguments)], stderr=subprocess.PIPE, text=True, env=os.environ | (env or {}), cwd=cwd
    )
    child.log = []
    child.reader = threading.Thread(target=lambda: [child.log.append(line) for line in child.stderr], daemon=True)
    try:
        for line in child.stderr:
            child.log.append(line)
            if found := re.search(ready, line):
                child.url = found[1]
                break
        else:
            raise AssertionError("".join(child.log))
        child.reader.start()
        yield child
    finally:
        child.kill()
        child.wait()


def cloud_process(model, *flags, name="sqs-cloud", **options):
    port = [] if "--port" in flags else ["--port=0"]
    return process(name, model, *port, "--threads=1", *flags, ready=r'ready"?,? "?url\W+(http[^\s"]+)', **options)


@contextmanager
def holding(log):
    """Holds an engine's passes, by a file beside `log`. Yields a function that lists what it has logged since."""
    log.write_text("")
    log.with_name("hold").touch()
    try:
        yield lambda: sorted(log.read_text().split())
    finally:
        log.with_name("hold").unlink()


class Gated:
    """Wraps a backend, to watch its passes and to hold them up."""

    def __init__(self, backend, delay=0.0):
        self.backend, self.delay, self.passes = backend, delay, []
        self.gate, self.entered, self.fault = threading.Event(), threading.Event(), None
        self.gate.set()

    def __getattr__(self, name):
        return getattr(self.backend, name)

    def start(self, batch):
        return lambda: self.run(batch)

    def run(self, batch):
        self.passes.append([(rows.start, len(rows.tokens), rows.scored) for rows in batch])
        self.entered.set()
        assert self.gate.wait(PATIENCE)
        time.sleep(self.delay)
        if self.fault:
            self.fault(batch)
        return self.backend.run(batch)
