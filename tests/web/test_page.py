"""The page, in headless Chromium."""

import json

import pytest
from playwright.sync_api import expect, sync_playwright

from support.live import need, open_server, wait_for

pytestmark = pytest.mark.slow

MARKUP = "<img src=x onerror=alert(1)> 🦩 </div>"


@pytest.fixture
def page():
    with sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=need("chromium")).new_page()
        expect.set_options(timeout=60_000)
        problems = []
        page.on("pageerror", lambda error: problems.append(error))
        page.on(
            "request", lambda request: request.url.startswith("http://127.0.0.1:") or problems.append(request)
        )
        yield page
        assert not problems


def add_to_requests(page, **fields):
    page.route(
        "**/completions",
        lambda route: route.continue_(post_data=json.dumps(route.request.post_data_json | fields)),
    )


def ask(page, text):
    page.get_by_label("Prompt").fill(text)
    page.get_by_label("Prompt").press("Enter")


@pytest.mark.parametrize("mode", ["chat", "complete"])
def test_output_stays_text_and_tokens_show_their_alternatives(page, server, tokenizer, mode):
    page.goto(server.url)
    add_to_requests(page, vllm_xargs={"script": tokenizer.encode(MARKUP).ids})
    page.get_by_label("Mode").select_option(mode)
    ask(page, "<b>the</b>")
    expect(page.locator(".reply")).to_contain_text(MARKUP)
    expect(page.locator("#log")).to_contain_text("<b>the</b>")
    assert page.locator("#log img, #log b").count() == 0

    tokens = page.locator(".token")
    tip = page.get_by_role("tooltip")
    assert tokens.first.evaluate("token => getComputedStyle(token).backgroundColor") != "rgba(0, 0, 0, 0)"
    tokens.first.hover()
    expect(tip.locator(".chosen")).to_contain_text('"<"')
    assert tip.locator("div").count() >= 5
    tokens.first.focus()
    page.keyboard.press("ArrowRight")
    expect(tip.locator(".chosen")).to_contain_text(tokens.nth(1).text_content())
    expect(page.locator("#figures")).to_contain_text("KV used")


def test_beams_stand_side_by_side_with_their_scores(page, server):
    page.goto(server.url)
    page.get_by_label("Mode").select_option("complete")
    page.get_by_label("Beams").fill("3")
    page.get_by_label("Max tokens").fill("5")
    ask(page, "the")
    beams = server.complete(prompt="the", n=3, use_beam_search=True, max_tokens=5)["choices"]
    expect(page.locator(".score")).to_contain_text([f"{beam['score']:.3f}" for beam in beams])
    assert len({reply.bounding_box()["y"] for reply in page.locator(".reply").all()}) == 1


def test_a_stream_is_live_and_can_be_stopped_and_an_error_is_shown(page, server):
    page.goto(server.url)
    add_to_requests(page, ignore_eos=True, vllm_xargs={"dawdle": 0.5})
    ask(page, "the")
    expect(page.locator(".token").first).to_be_attached()
    page.get_by_role("button", name="Stop").click()
    wait_for(server.is_idle, 30)
    ask(page, "the " * 600)
    expect(page.get_by_role("alert")).to_contain_text("the context limit is 512")
    expect(page.get_by_label("Prompt")).to_have_value("the " * 600)


def test_it_asks_for_the_api_key(page, tiny):
    with open_server(tiny, "--api-key", "secret") as server:
        page.goto(server.url)
        for key in ("wrong", "secret"):
            page.get_by_label("API key").fill(key)
            page.get_by_role("button", name="Unlock").click()
            expect(page.get_by_role("alert")).to_be_visible(visible=key == "wrong")
        expect(page.locator("#unlock")).to_be_hidden()
        ask(page, "the")
        expect(page.locator(".token").first).to_be_attached()
