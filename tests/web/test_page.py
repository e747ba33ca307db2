"""The page, in headless Chromium."""

import json
import math
import re

import pytest
from playwright.sync_api import expect

from support import plugins
from support.browser import open_browser
from support.live import open_server, wait_for

pytestmark = pytest.mark.slow

MARKUP = "<img src=x onerror=alert(1)> 🦩 </div>"
PHONE = {"width": 360, "height": 640}
MARKDOWN = [
    ("# A\nb\nc\n\nD\n---\n***", "<h2>A</h2><p>b\nc</p><h3>D</h3><hr>"),
    ("***a** b* ~~c~~ `*d*` \\*e", "<p><em><strong>a</strong> b</em> <del>c</del> <code>*d*</code> *e</p>"),
    ("2*3*4 a_b_c **open `open [a]", "<p>2*3*4 a_b_c **open `open [a]</p>"),
    ("```c\n# a\n\n  b", "<figure><figcaption>c</figcaption><pre><code># a\n\n  b</code></pre></figure>"),
    (
        "a\n\n7. b\n  - c\n\n9. d",
        '<p>a</p><ol><li value="7"><p>b</p><ul><li><p>c</p></li></ul></li><li value="9"><p>d</p></li></ol>',
    ),
    ("> *a\n> b*\n>> c", "<blockquote><p><em>a\nb</em></p><blockquote><p>c</p></blockquote></blockquote>"),
    (
        "a|b\n-|-:\nc\\||d|e",
        '<table><thead><tr><th>a</th><th class="right">b</th></tr></thead>'
        '<tbody><tr><td>c|</td><td class="right">d</td><td>e</td></tr></tbody></table>',
    ),
    (
        "[a](mailto:b) (http://c.invalid). [d](data:e) [f](/g)",
        '<p><a href="mailto:b">a</a> (<a href="http://c.invalid">http://c.invalid</a>). '
        "[d](data:e) [f](/g)</p>",
    ),
]
# Draws a source after every `step` characters, and gives its HTML without the spans and the links' extras.
RENDER = """async ([source, step]) => {
    const { Passage } = await import("./passage.js");
    const { parseMarkdown } = await import("./markdown.js");
    const passage = new Passage("", parseMarkdown);
    for (let at = 0; at < source.length; at += step) {
        passage.append([{ text: source.slice(at, at + step), cluster: null }]);
        passage.draw();
    }
    return passage.element.innerHTML.replace(/<.?span>| (title|target|rel)="[^"]*"/g, "");
}"""


@pytest.fixture(scope="module")
def browser():
    with open_browser() as browser:
        yield browser


@pytest.fixture
def page(browser):
    problems = []

    def check_address(request):
        if not request.url.startswith("http://127.0.0.1:"):
            problems.append(request)

    def check_policy(message):
        if "Content Security Policy" in message.text:
            problems.append(message)

    with browser.new_page() as page:
        page.on("pageerror", lambda error: problems.append(error))
        page.on("request", check_address)
        page.on("console", check_policy)
        yield page
    assert not problems


@pytest.fixture
def gate(tmp_path):
    """A file. While it exists, `hold_replies` keeps the engine waiting."""
    path = tmp_path / "gate"
    path.touch()
    yield path
    path.unlink(missing_ok=True)


def add_to_requests(page, **fields):
    page.route(
        "**/completions",
        lambda route: route.continue_(post_data=json.dumps(route.request.post_data_json | fields)),
    )


def hold_replies(page, gate, at):
    """Replies wait at the gate before token number `at`."""
    add_to_requests(page, seed=0, ignore_eos=True, vllm_xargs={"gate": {"path": str(gate), "at": at}})


def answer_with(page, body, status=200, content_type="text/event-stream"):
    """Answer in the server's place, as a proxy does."""
    page.route(
        "**/completions", lambda route: route.fulfill(status=status, content_type=content_type, body=body)
    )


def chat_event(tokens, **delta):
    """`tokens` are pairs of a text and a logprob."""
    content = [
        {"token": text, "logprob": logprob, "bytes": list(text.encode()), "top_logprobs": []}
        for text, logprob in tokens
    ]
    return {"choices": [{"index": 0, "delta": delta, "logprobs": {"content": content}}]}


def stream_of(events):
    return "".join(f"data: {json.dumps(event)}\n\n" for event in events) + "data: [DONE]\n\n"


def button(page, name):
    return page.get_by_role("button", name=name)


def double_click(page, name):
    box = button(page, name).bounding_box()
    page.mouse.dblclick(box["x"] + box["width"] / 2, box["y"] + box["height"] / 2)


def wait_until_over(page):
    expect(button(page, "Send")).to_be_enabled()


def history_sent_with(page, text):
    with page.expect_request("**/completions") as sent:
        ask(page, text)
    return [message["content"] for message in sent.value.post_data_json["messages"]]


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
    add_to_requests(page, seed=0, ignore_eos=True, vllm_xargs={"dawdle": 0.5})
    ask(page, "the")
    expect(page.locator(".token").first).to_be_attached()
    button(page, "Stop").click()
    expect(page.locator(".note")).to_have_text("Cut off: you stopped it.")
    expect(page.get_by_role("alert")).to_be_hidden()
    wait_for(server.is_idle, 30)
    ask(page, "the " * 600)
    expect(page.get_by_role("alert")).to_contain_text("the context limit is 512")
    expect(page.get_by_label("Prompt")).to_have_value("the " * 600)


def test_it_asks_for_the_api_key_and_says_when_the_server_is_gone(page, tiny, gate):
    """These share a test because each needs a server of its own, which is slow to start."""
    alert = page.get_by_role("alert")
    field = page.get_by_label("API key")
    with open_server(tiny, "--api-key", "secret", "--logits-processors", *plugins.NAMES) as server:
        page.goto(server.url)
        expect(alert).to_contain_text("needs a key. Enter it in the API key field")
        for key, problem in [
            ("wrong", "did not accept"),
            ("\u201csecret\u201d", "cannot be sent"),
            (" ", "needs a key"),
            ("sec\u200bret", "cannot be sent"),
        ]:
            field.fill(key)
            button(page, "Unlock").click()
            expect(field).to_have_accessible_description(re.compile(f"{problem}.* API key field"))
            expect(field).to_have_attribute("aria-invalid", "true")
            expect(field).to_be_focused()
        field.fill("secret")
        field.press("Enter")
        expect(field).to_be_hidden()
        expect(alert).to_be_hidden()
        expect(page.get_by_label("Prompt")).to_be_focused()
        hold_replies(page, gate, at=3)
        ask(page, "the")
        expect(page.locator(".token").first).to_be_attached()

    expect(alert).to_contain_text("The connection was lost before the reply ended. Check that")
    expect(page.locator(".note")).to_contain_text("Cut off")
    ask(page, "anyone there?")
    expect(alert).to_contain_text("The server cannot be reached. Check")
    expect(page.get_by_label("Prompt")).to_have_value("anyone there?")


def test_an_answer_that_is_not_ringmills_is_explained_and_loses_no_text(page, server):
    page.goto(server.url)
    for status, content_type, body, message in [
        (502, "text/html", "<html>Bad Gateway</html>", r"a proxy.*HTTP 502.*try again"),
        (200, "text/html", "<html>Sign in</html>", r"a proxy.*HTTP 200.*try again"),
        (504, "application/json", '{"error": "timeout"}', r"a proxy.*HTTP 504.*try again"),
        (200, "text/event-stream", "data: <html>\n\n", r"could not be read.*try again"),
        (401, "text/html", "<html>Unauthorized</html>", r"API key field"),
    ]:
        answer_with(page, body, status, content_type)
        ask(page, "the")
        expect(page.get_by_role("alert")).to_have_text(re.compile(message))
        expect(page.get_by_role("alert")).not_to_contain_text("html")
        expect(page.get_by_label("Prompt")).to_have_value("the")
        expect(page.locator(".asked")).to_have_count(0)


def test_text_typed_after_send_is_kept_whether_the_send_works_or_fails(page, server):
    page.goto(server.url)
    page.get_by_label("Max tokens").fill("2")
    prompt = page.get_by_label("Prompt")
    held = []
    page.route("**/completions", lambda route: held.append(route))

    def send_and_type(text):
        button(page, "Send").click()
        page.keyboard.type(text)
        while not held:
            page.wait_for_timeout(5)  # Playwright runs a route's handler only during a call of its own.
        return held.pop()

    prompt.fill("first")
    send_and_type("a second").continue_()
    wait_until_over(page)
    expect(prompt).to_have_value("a second")

    send_and_type("a th").abort()
    wait_until_over(page)
    page.keyboard.type("ird")
    expect(prompt).to_have_value("a second\na third")


def test_a_double_click_on_send_sends_once_and_stops_nothing(page, server, gate):
    page.goto(server.url)
    page.get_by_label("Mode").select_option("complete")
    page.get_by_label("Max tokens").fill("4")
    page.get_by_label("Prompt").fill("the")
    hold_replies(page, gate, at=0)
    double_click(page, "Send")
    gate.unlink()
    expect(page.locator(".note")).to_have_text(["Cut off: it reached Max tokens (4)."])

    # This time the second half of the double click comes after the reply has ended.
    page.mouse.down(click_count=2)
    page.mouse.up(click_count=2)
    assert page.locator(".turn").count() == 1


def test_stop_before_any_text_takes_the_turn_back(page, server, gate):
    page.goto(server.url)
    hold_replies(page, gate, at=0)
    with page.expect_response("**/completions"):
        ask(page, "first")
    double_click(page, "Stop")
    expect(page.get_by_label("Prompt")).to_have_value("first")
    expect(page.locator(".asked, .reply")).to_have_count(0)
    assert history_sent_with(page, "second") == ["second"]


def test_a_message_that_the_server_aborts_before_any_text_is_given_back(page, server):
    choice = {"index": 0, "delta": {"content": ""}, "logprobs": None, "finish_reason": "abort"}
    page.goto(server.url)
    answer_with(page, f"data: {json.dumps({'choices': [choice]})}\n\ndata: [DONE]\n\n")
    ask(page, "first")
    expect(page.locator("#error")).to_contain_text("aborted the request")
    expect(page.get_by_label("Prompt")).to_have_value("first")
    assert history_sent_with(page, "second") == ["second"]


def test_only_a_reply_that_was_cut_off_is_marked(page, server, tokenizer):
    script = {"script": tokenizer.encode("a mill").ids}
    body = {"messages": [{"role": "user", "content": "the"}], "stream": True, "vllm_xargs": script}
    body |= {"logprobs": True, "top_logprobs": 1}
    whole = server.http.post("/v1/chat/completions", json=body).text
    unfinished = whole.replace('"finish_reason":"stop"', '"finish_reason":null')
    without_done = unfinished.removesuffix("data: [DONE]\n\n")
    error = f"data: {json.dumps({'error': {'message': MARKUP}})}\n\ndata: [DONE]\n\n"

    page.goto(server.url)
    for stream, notes, alert in [
        (whole, [], ""),
        (": a proxy's comment\n\n" + whole.replace("\n", "\r\n"), [], ""),
        (whole.replace('"stop"', '"abort"'), ["Cut off: the server aborted the request."], ""),
        (without_done, ["Cut off: an error interrupted it."], re.compile("connection was lost")),
        (without_done + error, ["Cut off: an error interrupted it."], MARKUP),
    ]:
        answer_with(page, stream)
        ask(page, "the")
        wait_until_over(page)
        reply = page.locator(".reply").last
        expect(reply).to_contain_text("a mill")
        expect(reply.locator(".note")).to_have_text(notes)
        expect(page.locator("#error")).to_have_text(alert)
    assert history_sent_with(page, "more") == ["the", "a mill"] * 5 + ["more"]


@pytest.mark.parametrize("mode", ["chat", "complete"])
def test_a_character_of_several_tokens_is_shaded_by_all_of_them(page, server, tokenizer, mode):
    characters = ["🦩", "🇳🇱", "e\u0301"]
    ids = [tokenizer.encode(character).ids for character in characters]
    # The model finds every forced token unlikely, and their products would all look alike.
    logprob = -0.25
    script = {"script": [id for each in ids for id in each]}

    def set_logprobs(route):
        response = route.fetch(post_data=route.request.post_data_json | {"vllm_xargs": script})
        body = re.sub(r'"logprob":[^,}]+', f'"logprob":{logprob}', response.text())
        body = re.sub(
            r'"token_logprobs":\[[^]]*', lambda old: re.sub(r"-?\d[^,]*", f"{logprob}", old[0]), body
        )
        route.fulfill(response=response, body=body)

    page.goto(server.url)
    page.route("**/completions", set_logprobs)
    page.get_by_label("Mode").select_option(mode)
    ask(page, "the")
    wait_until_over(page)
    for span, character, tokens in zip(page.locator(".token").all(), characters, ids, strict=False):
        probability = math.exp(logprob * len(tokens))
        shade = span.evaluate("span => span.style.getPropertyValue('--improbability')")
        assert float(shade) == pytest.approx(1 - probability)
        assert span.text_content() == character
        span.hover()
        expect(page.get_by_role("tooltip")).to_contain_text(
            f"{len(tokens)} tokens, together {probability:.1%}"
        )
    expect(page.locator(".reply")).to_contain_text("".join(characters))

    # Max tokens can fall inside a character, whose first bytes must not vanish.
    page.get_by_label("Max tokens").fill("2")
    ask(page, "the")
    expect(page.locator(".reply").nth(1).locator(".token")).to_have_text(["\ufffd"])


def test_the_popover_goes_when_its_text_does(page, server, tokenizer):
    page.goto(server.url)
    add_to_requests(page, vllm_xargs={"script": tokenizer.encode("a\n" * 40).ids})
    ask(page, "the")
    wait_until_over(page)
    token = page.locator(".token").first
    popover = page.get_by_role("tooltip")
    for leave in [
        lambda: page.locator("#log").evaluate("log => log.scrollTop = log.scrollHeight"),
        lambda: page.keyboard.press("Escape"),
        token.blur,
        # A real click would move the focus, which closes the popover before its text has gone.
        lambda: button(page, "Clear").dispatch_event("click"),
    ]:
        page.get_by_label("Prompt").focus()
        token.focus()
        expect(popover).to_be_in_viewport(ratio=1)
        leave()
        expect(popover).to_be_hidden()


def test_beams_show_progress_and_keep_their_scores_in_sight(page, server, gate):
    page.goto(server.url)
    page.get_by_label("Beams").fill("2")
    page.get_by_label("Max tokens").fill("4")
    hold_replies(page, gate, at=0)
    page.get_by_label("Mode").select_option("complete")
    ask(page, "the\n" * 60)  # Each beam repeats the prompt, and so is taller than the log.
    progress = page.locator(".progress")
    expect(progress).to_have_text(re.compile(r"Searching with 2 beams.*[1-9]\d* s"))
    gate.unlink()
    wait_until_over(page)
    expect(progress).to_have_count(0)

    scores = page.locator(".score")
    expect(scores).to_contain_text(["#1", "#2"])
    expect(page.locator(".note").first).not_to_be_in_viewport()
    page.locator(".note").first.scroll_into_view_if_needed()
    for score in scores.all():
        expect(score).to_be_in_viewport(ratio=0.9)


def test_a_phone_gives_most_of_its_screen_to_the_log(page, server):
    page.set_viewport_size(PHONE)
    page.goto(server.url)
    expect(page.locator("#figures")).to_contain_text("KV used")
    page.get_by_label("Beams").fill("8")
    page.get_by_label("Max tokens").fill("4")
    ask(page, "the")
    wait_until_over(page)
    assert page.locator("#log").bounding_box()["height"] > 0.58 * PHONE["height"]
    assert page.evaluate("document.documentElement.scrollWidth") == PHONE["width"]
    expect(page.locator(".score").first).to_be_in_viewport(ratio=0.9)
    for control in page.locator("#ask").locator("textarea, select, input, button").all():
        expect(control).to_be_in_viewport(ratio=1)
        assert control.bounding_box()["height"] >= 36


def test_a_thought_is_folded_can_be_read_live_and_goes_into_the_history(page, server, tokenizer, gate):
    thought = tokenizer.encode("<think>the *wheel*").ids
    script = thought + tokenizer.encode(" turns</think>the **mill**").ids
    page.goto(server.url)
    add_to_requests(page, vllm_xargs={"script": script, "gate": {"path": str(gate), "at": len(thought)}})
    with page.expect_request("**/completions") as sent:
        ask(page, "the")
    assert "max_tokens" not in sent.value.post_data_json
    summary = page.locator(".thought summary")
    text = page.locator(".thought .passage")
    expect(summary).to_have_text("Thinking…")
    expect(text).to_be_hidden()
    summary.click()
    page.keyboard.press("Tab")
    expect(page.get_by_role("tooltip").locator(".chosen")).to_contain_text('"t')

    gate.unlink()
    wait_until_over(page)
    expect(summary).to_have_text("Thought")
    expect(text).to_have_text("the *wheel* turns")
    expect(text.locator(".token").first).to_be_focused()
    expect(page.locator(".markdown")).to_have_text("the mill")

    page.get_by_label("Max tokens").fill(str(len(thought)))
    ask(page, "again")
    expect(page.locator(".note")).to_contain_text("Cut off while thinking, before any answer: it reached Max")
    with page.expect_request("**/completions") as sent:
        ask(page, "more")
    assert sent.value.post_data_json["messages"][1::2] == [
        {"role": "assistant", "content": "the **mill**", "reasoning": "the *wheel* turns"},
        {"role": "assistant", "content": "", "reasoning": "the *wheel*"},
    ]


def test_text_gets_its_own_tokens_whatever_the_markers_are(page, server):
    """The markers here spell the same words as the text, but only the text's tokens are certain."""
    events = [
        chat_event([("", -9), ("analysis", -9), ("<|message|>", -9), ("\n", -9)]),
        chat_event([("analysis", 0)], reasoning="analysis"),
        chat_event([(" <", 0)], reasoning=" "),
        chat_event([("final", 0), ("\n", -9), ("<|end|>", -9)], reasoning="<final"),
        chat_event([("final", -9), ("", -9), ("end", 0), ("<|end|>", -9)], content="end"),
        chat_event([], content=" without a token"),
    ]
    page.goto(server.url)
    answer_with(page, stream_of(events))
    ask(page, "the")
    wait_until_over(page)
    expect(page.locator(".passage")).to_have_text(["analysis <final", "end without a token"])
    expect(page.locator(".token")).to_have_text(["analysis", " <", "final", "end"])
    shades = "spans => spans.map(span => span.style.getPropertyValue('--improbability'))"
    assert page.locator(".token").evaluate_all(shades) == ["0"] * 4


def test_markdown_is_rendered_the_same_whole_or_streamed(page, server):
    page.goto(server.url)
    for source, html in MARKDOWN:
        for step in (len(source), 1):
            assert page.evaluate(RENDER, [source, step]) == html


def test_markdown_in_an_answer_loads_nothing_and_keeps_its_tokens(page, server, tokenizer):
    source = "**a** b\n\n![c](https://mill.invalid/c.png) [d](javascript:alert(1)) <script>e</script>"
    source += "\n```\n" + "wide " * 10
    page.set_viewport_size(PHONE)
    page.goto(server.url)
    add_to_requests(page, vllm_xargs={"script": tokenizer.encode(source).ids})
    ask(page, "**the**")
    wait_until_over(page)
    expect(page.locator(".asked")).to_have_text("**the**")
    expect(page.locator(".reply")).to_contain_text("c [d](javascript:alert(1)) <script>e</script>")
    expect(page.locator(".reply a")).to_have_attribute("rel", "noopener noreferrer")
    assert page.locator("#log img, #log script").count() == 0
    assert page.locator(".reply").bounding_box()["width"] < PHONE["width"]
    page.locator("strong .token").focus()
    page.keyboard.press("ArrowRight")
    expect(page.locator("p > .token").first).to_be_focused()

    page.get_by_label("Mode").select_option("complete")
    ask(page, "the")
    expect(page.locator(".reply").nth(1)).to_contain_text(source)


def test_streaming_keeps_the_selection_and_the_focus(page, server):
    page.goto(server.url)
    kept = page.evaluate("""async () => {
        const { Passage } = await import("./passage.js");
        const { parseMarkdown } = await import("./markdown.js");
        const passage = new Passage("", parseMarkdown);
        document.body.append(passage.element);
        const add = (...texts) => {
            passage.append(texts.map((text) => ({ text, cluster: [{ logprob: 0 }] })));
            passage.draw();
        };
        add("a", " mill ", "**", "turns");
        passage.element.querySelector(".token:last-child").focus();
        getSelection().selectAllChildren(passage.element.querySelector(".token"));
        add(" on");
        const selected = String(getSelection());
        add("**");
        return [selected, document.activeElement.textContent, document.activeElement.parentNode.localName];
    }""")
    assert kept == ["a", "turns", "strong"]


def test_no_markdown_is_slow_or_deep(page, server):
    """In quadratic time, any one of these would take many seconds."""
    page.goto(server.url)
    page.evaluate(
        """async (patterns) => {
            const { parseMarkdown } = await import("./markdown.js");
            const depthOf = (nodes = []) =>
                nodes.reduce((most, node) => Math.max(most, 1 + depthOf(node.children)), 0);
            for (const pattern of patterns) {
                const source = pattern.repeat(1e5 / pattern.length) + "a* ".repeat(999);
                const began = performance.now();
                const depth = depthOf(parseMarkdown(source, 0));
                if (depth > 100 || performance.now() - began > 5000) throw new Error(pattern);
            }
        }""",
        [">", "- ", "*a ", "[", "[a](http://(", "<http://", "` ``", " ", "a|b\n"],
    )
