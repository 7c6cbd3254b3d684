import asyncio
import threading
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest

from cloud_verifier.backends import BackendOptions
from cloud_verifier.backends.onnx import OnnxBackend
from cloud_verifier.backends.torch import TorchBackend
from cloud_verifier.serving.connection import Throttle
from edge_runtime import AsyncClient, Client, ProtocolError
from parts import tiny
from parts.running import PATIENCE, Gated, fetch, metric, serving, until
from parts.tables import TableBackend, scripted

SCHEMES = ["cloud", "coupled", "c-sqs", "k-sqs", "qs"] * 2


def answers(draft, url, together, length=30, **options):
    async def ask():
        async with AsyncClient(draft, url, threads=1) as client:
            calls = [
                client.generate(
                    tiny.some_tokens(20 + 9 * n, n), scheme=s, seed=n, max_tokens=length, ignore_eos=True, **options
                )
                for n, s in enumerate(SCHEMES)
            ]
            return await asyncio.gather(*calls) if together else [await call for call in calls]

    return [result.token_ids for result in asyncio.run(ask())]


@pytest.mark.parametrize("kind", ["int8", "fp32", "torch"])
def test_a_seed_gives_the_same_text_alone_and_among_others(pair, kind):
    bundle = pair.int8 if kind == "int8" else pair.target
    backend = Gated(
        TorchBackend(BackendOptions(str(pair.source), device="cpu"))
        if kind == "torch"
        else OnnxBackend(bundle, threads=1)
    )
    with serving(backend, kept_caches=0) as url:
        alone = answers(pair.draft, url, together=False)
        backend.delay = 0.01
        assert answers(pair.draft, url, together=True) == alone
    assert any(len(each) > 4 and len({rows for _, rows, _ in each}) > 1 for each in backend.passes)


def test_under_a_tight_budget_caches_are_evicted_and_no_text_changes(pair, slow, cloud):
    budget, slow.delay = 2 * slow.cache_bytes(256), 0.002
    used = []
    with serving(slow, cache_bytes=budget) as url:
        slow.fault = lambda batch: used.append(metric(url, "sqs_cache_bytes") + metric(url, "sqs_cache_kept_bytes"))
        assert answers(pair.draft, url, True, length=90) == answers(pair.draft, cloud, True, length=90)
        assert metric(url, "sqs_cache_evictions_total") > 0 and 0 < max(used) <= budget


def test_a_budget_too_small_for_the_context_shortens_it(pair, slow):
    with serving(slow, cache_bytes=slow.cache_bytes(128)) as url, Client(pair.draft, url) as client:
        assert client.room([1] * 28) == 100


def test_a_prefix_is_reused_within_a_key_and_never_across_keys(pair, slow):
    prompt, starts = tiny.some_tokens(40), []
    with serving(slow, keys=["one", "two"]) as url:
        for key, seed in (("one", None), ("two", None), ("one", None), ("one", 1), ("one", 1)):
            with Client(pair.draft, url, api_key=key) as client:
                slow.passes.clear()
                client.generate(prompt, scheme="cloud", max_tokens=3, ignore_eos=True, seed=seed)
                starts.append(slow.passes[0][0][0])
    assert starts == [0, 0, 39, 0, 39]  # A seeded request cannot use entries that an unseeded one wrote.


def test_a_long_prefill_goes_in_chunks_beside_others(pair, slow):
    with serving(slow) as url, Client(pair.draft, url) as client:
        stream = client.stream([1], scheme="cloud", max_tokens=400, ignore_eos=True)
        next(stream)
        client.generate(tiny.some_tokens(200), scheme="cloud", max_tokens=1)
        stream.close()
    shared = [each for each in slow.passes if any(scored == 0 for _, _, scored in each)]
    assert len(shared) > 3 and all(len(each) == 2 and sum(rows for _, rows, _ in each) <= slow.chunk for each in shared)


def test_running_out_of_memory_delays_a_request_and_a_fault_fails_only_its_own(pair, slow):
    shortages = [MemoryError()] * 3

    def fault(batch):
        if any(rows.text[0] == 1 for rows in batch):
            raise RuntimeError("a bug")
        if any(rows.end == 9 for rows in batch) and shortages:
            raise shortages.pop()

    options = {"scheme": "cloud", "seed": 0, "max_tokens": 30, "ignore_eos": True}
    with serving(slow) as url, Client(pair.draft, url) as client, ThreadPoolExecutor() as pool:
        expected, slow.fault = client.generate([2], **options).token_ids, fault
        survivor = pool.submit(client.generate, [2], **options)
        until(lambda: not shortages)
        with pytest.raises(ProtocolError, match="RuntimeError"):
            client.generate([1], **options)
        assert survivor.result().token_ids == expected and survivor.result().stats.reconnects > 0


def test_forty_requests_share_passes_and_keep_their_texts(pair):
    backend = Gated(TorchBackend(BackendOptions(str(pair.source), device="cpu", max_batch=64)))

    async def ask(url):
        async with AsyncClient(pair.draft, url, threads=1) as client:
            options = {"scheme": "cloud", "temperature": 0, "max_tokens": 8, "ignore_eos": True}
            calls = asyncio.gather(*(client.generate([n], **options) for n in range(40)))
            await asyncio.to_thread(until, lambda: metric(url, "sqs_active_requests") == 40)
            backend.gate.set()
            return await calls

    with serving(backend) as url:
        backend.passes.clear(), backend.gate.clear()
        results = asyncio.run(ask(url))
    assert max(map(len, backend.passes)) == 40
    assert [results[n].token_ids for n in (0, 17, 39)] == [tiny.greedy(pair.source, [n], 8) for n in (0, 17, 39)]


@pytest.mark.parametrize(("ranks", "stages"), [(2, 1), (1, 3), (2, 2)])
def test_ranks_and_stages_have_passes_in_flight_together(pair, ranks, stages):
    table = TableBackend(scripted(tiny.SIZE, [5, 6, 7]), pair.target.manifest.vocabulary)
    table.tokenizer_json = tiny.tokenizer().to_str()
    table.ranks = ranks
    table.stages = stages
    backend, all_in_flight = Gated(table), threading.Barrier(ranks * stages)

    def meet(batch):
        if batch[0].start == 0:
            all_in_flight.wait(PATIENCE)

    with serving(backend) as url, Client(pair.draft, url) as client, ThreadPoolExecutor() as pool:
        backend.fault = meet
        generate = partial(client.generate, scheme="cloud", temperature=0, max_tokens=6)
        results = list(pool.map(generate, [[n] for n in range(ranks * stages)]))
    assert [result.token_ids for result in results] == [[5, 6, 7] * 2] * ranks * stages


def test_a_backend_that_can_run_nothing_turns_unhealthy(pair, slow):
    def fault(batch):
        raise RuntimeError("the device is lost")

    with serving(slow) as url, Client(pair.draft, url) as client, ThreadPoolExecutor() as pool:
        slow.fault = fault
        pool.submit(client.generate, "Hi")
        until(lambda: fetch(f"{url}/health").status == 503)
        client.close()


def test_one_keys_frames_wait_and_anothers_do_not():
    async def order():
        throttle, served = Throttle(), []

        async def decode(owner, seconds):
            await throttle.admit(owner)
            served.append(owner)
            throttle.charge(owner, seconds)

        await asyncio.gather(decode(1, 0.5), decode(1, 0), decode(2, 0))
        return served

    assert asyncio.run(order()) == [1, 2, 1]
