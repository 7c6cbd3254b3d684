"""The page at /, in a real browser, against real servers on loopback."""

import os
import re
import shutil
import socket
from contextlib import ExitStack, contextmanager
from dataclasses import replace

import pytest
from playwright.sync_api import expect, sync_playwright

from cloud_verifier.engine.hints.sources import text as text_hints
from edge_runtime.results import SOURCE_LABELS
from parts.agents import Scripted, edge
from parts.endpoints import HI, endpoint_on_a_thread
from parts.running import PATIENCE, Gated, fetch, metric, port_of, process, serving, until
from parts.verifiers import saying
from sqs_core.wire.messages import Source

BROWSER = os.environ.get("SQS_TEST_BROWSER") or shutil.which("chromium") or shutil.which("google-chrome")
OFFLINE = [
    "--disable-gpu",
    "--disable-quic",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
    "--no-proxy-server",
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
]
HTML = '<img src=x onerror="document.title=1"><script>document.title=2</script></div><b>&amp;\n  é '
VERDICT = re.compile(r"\d× as fast|Slower: |About as fast")


@pytest.fixture(scope="module")
def browser():
    if not BROWSER:
        pytest.skip("there is no chromium on PATH, and SQS_TEST_BROWSER names no other")
    expect.set_options(timeout=1000 * PATIENCE)
    with sync_playwright() as playwright, playwright.chromium.launch(executable_path=BROWSER, args=OFFLINE) as made:
        yield made


@pytest.fixture
def page(browser):
    """No script may fail, the page's own policy must have nothing to block, and all must come from one server."""
    faults = []
    with browser.new_page(viewport={"width": 900, "height": 700}) as page:
        page.set_default_timeout(1000 * PATIENCE)
        page.sent = []
        page.on("request", lambda request: page.sent.append(request))
        page.on("pageerror", lambda error: faults.append(error))
        page.on("console", lambda message: "Failed to load" in message.text or faults.append(message.text))
        yield page
    assert faults == [] and len({port_of(request.url) for request in page.sent}) == 1


@contextmanager
def site(cloud, keys=()):
    with endpoint_on_a_thread("", cloud, keys) as url:
        yield url.removesuffix("v1")


def visit(page, url, **settings):
    page.goto(url)
    page.get_by_role("button", name="Settings").click()
    for name, value in settings.items():
        page.fill(f"[name={name}]", str(value))


def ask(page, text, key="Enter"):
    page.get_by_label("Message").fill(text)
    page.keyboard.press(key)


def finished(page, turns=1):
    expect(page.locator(".turn")).to_have_count(turns)
    expect(page.get_by_role("button", name="Send")).to_be_visible()
    return page.locator(".turn").last


def bodies(page):
    return [request.post_data_json for request in page.sent if request.method == "POST"]


def marks(answer):
    """The number of tokens by their label. The legend must say the same."""
    titles = answer.locator(".text [title]").evaluate_all("spans => spans.map(span => span.title)")
    counts = {title: titles.count(title) for title in titles}
    assert answer.locator(".legend button").all_text_contents() == [f"{label} {n}" for label, n in counts.items()]
    return counts


def test_a_chat_shows_the_targets_text_and_who_guessed_each_token(page, pair, cloud, client):
    """In rounds, where no count depends on a clock."""
    settings = {"seed": 3, "max_tokens": 40}
    expected = client.chat(HI, scheme="c-sqs", ignore_eos=True, **settings)
    text, stats = expected.text, expected.stats
    with edge("--cloud", cloud, "--draft", pair.draft, "--scheme=c-sqs", "--ignore-eos") as child:
        visit(page, child.url, **settings)
        expect(page.locator("#model")).to_have_text(stats.model)
        ask(page, "Hi")
        first = finished(page)
        assert first.locator(".text").text_content() == text
        assert marks(first) == {"the edge's draft": stats.accepted, "not guessed": 40 - stats.accepted}
        expect(first.locator(".saved")).to_have_text(f"{40 - stats.passes} of 40")
        assert float(first.locator(".rate").text_content()) > 0

        first.get_by_role("button", name="the edge's draft").press("Space")
        assert first.locator(".text [title]:not(.unpicked)").count() == stats.accepted

        ask(page, "Go on")
        finished(page, 2)
        page.get_by_role("button", name="New chat").click()
        ask(page, "Hi")
        finished(page)
    one, two, anew = bodies(page)
    said = {"role": "assistant", "content": text.strip()}
    assert two["messages"] == [*HI, said, {"role": "user", "content": "Go on"}] and anew["messages"] == HI
    assert one["user"] == two["user"] != anew["user"]


def test_the_race_gives_one_text_twice_and_neither_run_helps_the_other(page, pair):
    question = "Say it, and nothing else."
    backend = Gated(saying(pair, "0123456789"), delay=0.005)
    with serving(backend) as cloud, site(cloud) as url:
        visit(page, url, max_tokens=50)
        for turns in (1, 2):  # The second race could copy the first, and go on from its cache.
            backend.passes.clear()
            ask(page, question, "Control+Enter")
            race = finished(page, turns)
            expect(race.locator(".verdict")).to_have_text(VERDICT)
            guessing, plain = race.locator(".answer").all()
            assert guessing.locator(".text").text_content() == plain.locator(".text").text_content()
            counts = marks(guessing)
            assert marks(plain) == {"not guessed": 50} and counts["not guessed"] < 50 and "earlier texts" not in counts
            expect(race.locator(".finding")).to_have_text(
                f"The same text, in {counts['not guessed']} passes against 50."
            )
            assert {len(batch) for batch in backend.passes} == {1}
            assert [batch[0][0] for batch in backend.passes].count(
                0
            ) == 3  # With the warm-up, each read from the start.
    runs = [body for body in bodies(page) if body["max_tokens"] == 50]
    assert [run.pop("scheme") for run in runs] == ["auto", "cloud"] * 2 and len({run.pop("user") for run in runs}) == 4
    assert runs[0] == runs[1] and runs[2] == runs[3] and runs[0]["seed"] != runs[2]["seed"]
    assert runs[0]["repeatable"] is False


def test_a_wrong_key_is_told_and_the_right_one_is_kept(page, pair):
    def enter(key):
        page.get_by_label("API key").fill(key)
        page.keyboard.press("Enter")

    with serving(saying(pair, "ab")) as cloud, site(cloud, keys=["right"]) as url:
        page.goto(url)
        enter("wrong")
        expect(page.get_by_role("alert")).to_have_text("That key is wrong.")
        page.keyboard.press("Escape")
        ask(page, "Hi")
        expect(page.get_by_role("dialog")).to_be_visible()
        enter(" right ")
        expect(page.get_by_role("dialog")).to_be_hidden()
        expect(page.get_by_label("Message")).to_have_value("Hi")
        visit(page, url, max_tokens=4)
        ask(page, "Hi")
        assert "ab" in finished(page).locator(".text").text_content()
    assert not any("right" in request.url for request in page.sent)


def test_a_verifier_that_is_down_is_told_and_nothing_is_lost(page, pair):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    status, alert = page.get_by_role("status"), page.get_by_role("alert")
    flags = "--port=0", f"--cloud=http://127.0.0.1:{port}", "--patience=1"
    with process("sqs-edge", "serve", *flags, ready=r"waiting.* url=(\S+)") as child, ExitStack() as verifier:
        page.goto(child.url)
        expect(status).to_have_text("The verifier is down")
        ask(page, "Hi")
        expect(alert).to_contain_text(f"127.0.0.1:{port}")
        expect(page.get_by_label("Message")).to_have_value("Hi")

        verifier.enter_context(serving(Gated(saying(pair, "ab"), delay=0.05), port=port))
        expect(status).to_have_text("Ready")
        page.keyboard.press("Enter")
        expect(page.locator(".text")).to_contain_text("ab")
        expect(alert).to_be_hidden()
        verifier.close()
        expect(alert).to_contain_text("gave up")
        expect(status).to_have_text("The verifier is down")
        expect(finished(page).locator(".text")).to_contain_text("ab")
        expect(page.locator(".note")).to_have_text("Cut short by an error.")
    expect(status).to_have_text("The server is out of reach")


def test_html_in_a_question_an_answer_or_a_models_name_stays_text(page):
    backend = Scripted()
    backend.script = HTML
    backend.info = replace(backend.info, model=HTML)
    with serving(backend) as cloud, site(cloud) as url:
        visit(page, url, max_tokens=len(HTML) + 1)
        for turns, key in ((1, "Enter"), (2, "Control+Enter")):
            ask(page, HTML, key)
            assert set(finished(page, turns).locator(".question, .text").all_text_contents()) == {HTML}
        assert page.locator("#model").text_content() == HTML
    assert page.locator(":is(.question, #model, #spoken) *, .text :not(span)").count() == 0 and page.title() == "sqs-sd"


def test_reasoning_that_is_split_out_is_shown_apart_and_sent_back(page):
    backend = Scripted()
    backend.script = "<think><b>Hm</think>Yes"
    with serving(backend) as cloud, edge("--cloud", cloud, "--split-reasoning") as child:
        page.goto(child.url)
        for turns in (1, 2):
            ask(page, "Hi")
            assert "".join(finished(page, turns).locator(".text i").all_text_contents()) == "<b>Hm"
    assert bodies(page)[1]["messages"][1] == {"role": "assistant", "content": "Yes", "reasoning_content": "<b>Hm"}


@pytest.mark.parametrize("key", ["Enter", "Control+Enter"])
def test_escape_stops_both_ends_and_a_phones_width_holds_it_all(page, pair, key):
    page.set_viewport_size({"width": 320, "height": 640})
    with serving(Gated(saying(pair, "ab"), delay=0.02)) as cloud, site(cloud) as url:
        visit(page, url, max_tokens=60_000)
        ask(page, "long" * 40, key)
        expect(page.locator(".text").first).to_contain_text("ab" * 22)
        page.keyboard.press("Escape")
        expect(finished(page).locator(".note").first).to_have_text("Stopped.")
        until(lambda: metric(cloud, "sqs_active_requests") == 0)
    expect(page.get_by_role("alert")).to_be_hidden()
    edges = page.locator("body *").evaluate_all("all => all.map(each => each.getBoundingClientRect().right)")
    assert max(edges) <= 320


def test_each_source_has_a_line_of_its_own_and_an_unknown_one_shows_too(page, pair, monkeypatch):
    monkeypatch.setattr(text_hints, "_LONGEST", text_hints.MatchKinds(Source.OTHER, [25] * 8, [25] * 8))
    with serving(Gated(saying(pair, "0123456789"), delay=0.005)) as cloud, site(cloud) as url:
        visit(page, url, max_tokens=50)
        ask(page, "Hi")
        assert marks(finished(page))["other"] > 0
    lines = page.locator(".text span").first.evaluate(
        """(span, sources) => sources.map(source => {
            span.dataset.source = source;
            const style = getComputedStyle(span);
            return `${style.textDecorationLine} ${style.textDecorationStyle}`;
        })""",
        sources := [*SOURCE_LABELS, "other", "local", "target"],
    )
    assert len(set(lines)) == len(sources)


def test_only_the_pages_own_files_need_no_key(cloud):
    with site(cloud, keys=["key"]) as url:
        assert "default-src 'self'" in fetch(url).headers["Content-Security-Policy"]
        assert fetch(f"{url}page/chat.js").headers.get_content_type() == "text/javascript"
        assert {fetch(f"{url}page/{name}").status for name in ("__init__.py", "..%2Fserver.py", "none.js")} == {404}
        assert fetch(url, headers={"Host": "other.test"}).status == 403
        assert fetch(f"{url}v1/models").status == fetch(url, b"{}").status == 401
