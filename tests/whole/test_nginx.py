"""The files in deploy/ under a real nginx. Only their ports and paths are changed."""

import json
import re
import shutil
import signal
import socket
import ssl
import subprocess
from contextlib import ExitStack, contextmanager
from functools import partial

import pytest
import trustme

from edge_runtime import Client, LinkError
from parts.faults import Openings, slow_cloud_process
from parts.running import ROOT, fetch, metric, port_of, process, serving, until

NGINX = shutil.which("nginx") or shutil.which("nginx", path="/usr/sbin")
KEY = {"Authorization": "Bearer key"}

pytestmark = pytest.mark.skipif(not NGINX, reason="nginx is not installed")


@contextmanager
def nginx(folder, servers, name="nginx.conf"):
    authority = trustme.CA()
    issued = authority.issue_cert("127.0.0.1")
    issued.cert_chain_pems[0].write_to_path(folder / "certificate.pem")
    issued.private_key_pem.write_to_path(folder / "key.pem")
    authority.cert_pem.write_to_path(folder / "ca.pem")
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    site = (ROOT / "deploy" / name).read_text().replace("/etc/sqs-sd", str(folder))
    line, default = re.search(r".*127\.0\.0\.1:(\d+).*", site).group(0, 1)
    site = site.replace(line, "\n".join(line.replace(default, str(port_of(url))) for url in servers))
    site = site.replace("listen 443", f"listen 127.0.0.1:{port}")
    site = site.replace("location / {", "location /a/b/ { rewrite ^/a/b(.*) $1 last; }\n location / {")
    paths = "".join(f"{kind}_temp_path {folder};" for kind in ("client_body", "proxy", "fastcgi", "uwsgi", "scgi"))
    (folder / "nginx.conf").write_text(f"daemon off; pid pid; events {{}} http {{ access_log off; {paths}\n{site}}}")
    child = subprocess.Popen([NGINX, "-p", folder, "-e", folder / "log", "-c", folder / "nginx.conf"])
    try:
        until(lambda: child.poll() is not None or (folder / "pid").exists())
        assert child.poll() is None, (folder / "log").read_text()
        yield f"https://127.0.0.1:{port}", folder / "ca.pem"
    finally:
        child.terminate()
        child.wait()


def test_it_carries_requests_keeps_metrics_private_and_needs_a_key(pair, slow, cloud, tmp_path):
    with serving(slow, keys=["key"]) as verifier, nginx(tmp_path, [verifier]) as (url, ca):
        for prefix in ("", "/a/b", "/a/b/"):
            with Client(pair.draft, url + prefix, api_key="key", ca_file=ca) as client:
                for scheme in (None, "c-sqs"):
                    assert client.generate("Hi", scheme=scheme, max_tokens=9, ignore_eos=True).stats.tokens == 9
                client.forget()
        trusting = ssl.create_default_context(cafile=ca)
        assert fetch(f"{url}/metrics", headers=KEY, context=trusting).status == 404
        assert fetch(f"{url}/v1/info", context=trusting).status == 401
    refusal = pytest.raises(LinkError, match="no API key")
    with nginx(tmp_path, [cloud]) as (url, ca), Client(pair.draft, url, ca_file=ca) as client, refusal:
        client.generate("Hi")


@pytest.mark.parametrize("name", ["sqs-cloud", "sqs-edge"])
def test_a_unit_suits_systemd_249_and_stops_no_worker_before_the_drain(name):
    unit = (ROOT / f"deploy/{name}.service").read_text()
    assert set(re.findall("%(.)", unit)) == {"C"} and "\nKillMode=mixed\n" in unit


def test_the_recipe_for_a_team_serves_each_key_under_its_name(slow, tmp_path):
    """The unit's own command line, with no systemd."""
    unit = (ROOT / "deploy/sqs-edge.service").read_text().replace("\\\n", "").replace("/etc/sqs-sd", str(tmp_path))
    command = re.search(r"ExecStart=\S+ (.*)", unit.replace("${NAME}", "127.0.0.1"))[1].split()
    (tmp_path / "team-keys").write_text("secret-1 name=ann\nsecret-2\n")
    (tmp_path / "verifier-key").write_text("key")
    with ExitStack() as stack:
        settings = {"SQS_CLOUD": stack.enter_context(serving(slow, keys=["key"]))}
        edge = stack.enter_context(process("sqs-edge", *command, "--port=0", ready=r"open (http\S+)", env=settings))
        url, ca = stack.enter_context(nginx(tmp_path, [edge.url], "nginx-edge.conf"))
        get = partial(fetch, context=ssl.create_default_context(cafile=ca))

        def complete(key, count):
            body = {"prompt": "Hi", "max_tokens": count, "ignore_eos": True, "stream": True, "user": "long" * 2**19}
            return get(f"{url}/v1/completions", body, {"Authorization": f"Bearer {key}", "Origin": url})

        replies = [complete("secret-1", 3), complete("secret-2", 5), complete("secret-1", 0), complete("ann", 1)]
        assert [reply.status for reply in replies] == [200, 200, 400, 401] and "[DONE]" in replies[0].text
        ann = {"Authorization": "Bearer secret-1"}
        assert [get(url + path, headers=ann).status for path in ("/", "/metrics", "//metrics")] == [200, 404, 404]
        assert [metric(edge.url, "sqs_edge_key_tokens_total", ann, key=key) for key in ("ann", "2")] == [3, 5]
        assert metric(edge.url, "sqs_edge_key_requests_total", ann, key="ann", status="400") == 1
        until(lambda: '"route": "/"' in edge.log[-1])
        lines = [json.loads(line) for line in edge.log if "/v1/completions" in line]
        assert [(line["key"], line.get("key_name")) for line in lines] == [(1, "ann"), (2, None), (1, "ann"), (0, None)]
        assert "secret" not in "".join(edge.log) + fetch(f"{edge.url}/metrics", headers=ann).text


def test_killing_and_restarting_replicas_loses_no_request(pair, client, tmp_path, monkeypatch):
    openings = Openings(monkeypatch)
    length = {"max_tokens": 150, "ignore_eos": True}
    seeded = [{"scheme": scheme, "seed": 1, **length} for scheme in ("qs", "k-sqs", "c-sqs", "coupled", "cloud")]
    expected = [client.generate("Hi", **options).token_ids for options in seeded]
    with ExitStack() as stack:

        def start(port=0):
            flags = "--api-key=key", "--drain-timeout=0.01", "--port", port
            return stack.enter_context(slow_cloud_process(pair.target.folder, *flags))

        replicas = [start() for _ in range(3)]
        url, ca = stack.enter_context(nginx(tmp_path, [replica.url for replica in replicas]))
        connect = partial(Client, pair.draft, url, api_key="key", ca_file=ca, threads=1)

        def disturb(index, ending):
            """Return whether a request on the defaults had to resume. They may all end before the signal."""
            with connect() as edge:  # An old one would keep its sockets, and never try a restarted replica.
                # These go first, one to each: nginx gives a replica that has failed only one trial connection a second.
                on_defaults = [edge.stream("Hello" * count, **length) for count in (1, 2, 3)]
                streams = on_defaults + [edge.stream("Hi", **options) for options in seeded]
                assert all(next(stream).token_id is not None for stream in streams)
                if busy := metric(replicas[index].url, "sqs_active_requests", KEY):
                    replicas[index].send_signal(ending)
                results = [list(stream)[-1].result for stream in streams]
            undisturbed = [openings.undisturbed(client, result).token_ids for result in results[: len(on_defaults)]]
            assert [result.token_ids for result in results] == undisturbed + expected
            if busy:
                replicas[index].wait()
                replicas[index] = start(port_of(replicas[index].url))
            return any(result.stats.reconnects for result in results[: len(on_defaults)])

        for index, ending in ((0, signal.SIGKILL), (0, signal.SIGTERM), (1, signal.SIGTERM), (2, signal.SIGTERM)):
            assert any(disturb(index, ending) for _ in range(6))
