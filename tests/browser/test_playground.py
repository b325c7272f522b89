"""The playground, driven in headless Chromium."""

import json
import shlex
import shutil
import threading

import pytest
import requests
from playwright.sync_api import expect, sync_playwright

from steerwrap import SteeringVector, from_prompt
from tests import reference, tiny
from tests.serving.running import running
from tests.serving.test_server import TOKENIZER, prompt_of, watched

VECTORS = {"first": tiny.vector(1), "second": tiny.vector(2)}
MARKUP = "<img src=x onerror=\"document.title='run'\"> **b** ${document.title='run'} {{7*7}}"
expect.set_options(timeout=30_000)


@pytest.fixture(scope="module")
def browser():
    with sync_playwright() as playwright:
        path = shutil.which("chromium") or shutil.which("google-chrome")
        yield playwright.chromium.launch(executable_path=path, args=["--disable-background-networking"])


@pytest.fixture(scope="module")
def server():
    with running(tiny.model(), TOKENIZER, VECTORS, {"topic": tiny.probe()}) as server:
        yield server


@pytest.fixture
def visit(browser):
    """Opens a page as a new visitor. No page may load anything from elsewhere."""
    contexts, loaded = [], []

    def visit(server, **options):
        contexts.append(browser.new_context(**options))
        page = contexts[-1].new_page()
        page.on("response", lambda response: loaded.append(response.url))
        page.on("requestfailed", lambda request: request.failure == "csp" or loaded.append(request.url))
        page.goto(server.url)
        page.get_by_role("button", name="Settings").click()
        set_number(page, "Temperature", 0)
        set_number(page, "Most new tokens", 6)
        return page

    yield visit
    for context in contexts:
        context.close()
    assert not [url for url in loaded if not url.startswith(("http://127.0.0.1", "blob:", "data:"))]


def set_number(page, label, value):
    page.get_by_label(f"number input for {label}").fill(str(value))


def say(page, text):
    page.get_by_label("Message").fill(text)
    page.keyboard.press("Enter")


def greedy(prompt, steering):
    return TOKENIZER.decode(reference.greedy(tiny.model(), prompt, steering, 6), skip_special_tokens=True)


def test_both_sides_of_a_chat_of_two_turns_equal_the_reference(server, visit):
    page = visit(server)
    set_number(page, "second", -0.5)
    sides = {"unsteered": [], "steered": [(VECTORS["first"], 1), (VECTORS["second"], -0.5)]}
    chats = {side: [] for side in sides}
    for turn, said in enumerate(("Hello", "Go on")):
        say(page, said)
        for side, chat in chats.items():
            chat.append({"role": "user", "content": said})
            reply = greedy(TOKENIZER.apply_chat_template(chat, add_generation_prompt=True).input_ids, sides[side])
            expect(page.locator(f".{side} p").nth(turn)).to_have_text(reply)
            chat.append({"role": "assistant", "content": reply})
    expect(page.locator(".steered .scored")).to_have_count(12)
    page.get_by_label("none").check()
    expect(page.locator(".scored")).to_have_count(0)
    page.get_by_role("button", name="New chat").click()
    expect(page.locator(".said")).to_have_count(0)


def test_visitors_share_nothing_and_text_stays_text(server, visit):
    one, other = visit(server), visit(server)
    set_number(one, "first", 0)
    say(one, MARKUP)
    expect(one.locator(".said")).to_have_text(MARKUP)
    say(other, "Hello")
    expect(other.locator(".steered p")).to_have_text(greedy(prompt_of("Hello"), [(VECTORS["first"], 1)]))
    expect(other.locator(".said")).to_have_text("Hello")
    assert one.title() == "steerwrap" and not one.locator(".transcript img").count()


def test_the_request_that_it_shows_works(server, visit):
    page = visit(server)
    set_number(page, "second", 0.25)
    page.get_by_role("button", name="Use this mix in code").click()
    python, request = page.locator(".cm-content").first, page.locator(".cm-content").last
    expect(python).to_contain_text("model.set_adapter({'first': 1, 'second': 0.25})")
    expect(request).to_contain_text("0.25")
    _, url, *_, body = shlex.split(request.inner_text())
    assert requests.post(url, json=json.loads(body) | {"max_tokens": 1}).status_code == 200


def test_with_no_vector_a_sentence_makes_one_that_can_be_cancelled_used_and_downloaded(visit):
    with running(tiny.model(), TOKENIZER, {}, api_key="key") as server:
        page = visit(server, http_credentials={"username": "", "password": "key"})
        page.get_by_label("New vector").fill("Be terse.")
        with watched(server, lambda _: threading.Event().wait(0.2)):
            page.keyboard.press("Enter")
            expect(page.locator("#status")).to_contain_text("Sampling")
            page.get_by_role("button", name="Cancel").click()
            expect(page.locator("#status")).to_have_text("Cancelled.")
        page.get_by_role("button", name="Make it").click()
        expect(page.locator("#status")).to_contain_text("Made new-1.")
        with page.expect_download() as download:
            page.get_by_text("Download new-1").click()
        download.value.save_as(file := download.value.path().with_suffix(".safetensors"))
        vector = SteeringVector.from_pretrained(file)
        assert vector == from_prompt(tiny.model(), TOKENIZER, "Be terse.")
        say(page, "Hello")
        expect(page.locator(".steered p")).to_have_text(greedy(prompt_of("Hello"), [(vector, 1)]))
        models = requests.get(f"{server.url}/v1/models", auth=("", "key")).json()["data"]
        assert [model["id"] for model in models] == ["tiny/model"]


def test_it_fits_a_phone_and_works_from_the_keyboard(server, visit):
    page = visit(server, viewport={"width": 360, "height": 700})
    page.get_by_label("range slider for first").focus()
    page.keyboard.press("ArrowLeft")
    page.get_by_label("Message").fill("Hello")
    page.keyboard.press("Tab")
    page.keyboard.press("Enter")
    expect(page.locator(".steered p")).to_have_text(greedy(prompt_of("Hello"), [(VECTORS["first"], 0.95)]))
    assert page.evaluate("document.documentElement.scrollWidth") <= 360


def test_stop_ends_the_reply(server, visit):
    page, passes = visit(server), []
    set_number(page, "Most new tokens", 250)
    with watched(server, lambda _: passes.append(threading.Event().wait(0.05))):
        say(page, "Hello")
        expect(page.locator(".steered .scored").first).to_be_attached()
        page.get_by_role("button", name="Stop").click()
        assert requests.post(f"{server.url}/v1/completions", json={"model": "first", "prompt": "a", "max_tokens": 1}).ok
    assert len(passes) < 150
