"""Anthropic's routes without the HTTP: from a body to a reply. The server and batch files both use them."""

from ringmill.web.anthropic.reply import MessagesReply
from ringmill.web.anthropic.request import MessagesBody
from ringmill.web.replies import Json, Reply
from ringmill.web.served import ServedModel


async def create_message(served: ServedModel, data: bytes, *, may_stream: bool = True) -> Reply:
    """`max_tokens` is cut to fit the context, since this protocol's agents ask for tens of thousands."""
    body = served.read_body(data, MessagesBody)
    name = served.check_name(body.model)
    messages, options = await served.run(body.as_chat, len(data))
    request, reply_format = await served.prepare_chat(
        name,
        messages,
        body.sampling_fields(),
        options,
        body_bytes=len(data),
        streaming=may_stream and bool(body.stream),
    )
    return MessagesReply(request, reply_format, body, name)


async def count_tokens(served: ServedModel, data: bytes) -> Json:
    body = served.read_body(data, MessagesBody)
    served.check_name(body.model)
    messages, options = await served.run(body.as_chat, len(data))
    prompt = await served.render(messages, options, body_bytes=len(data))
    return {"input_tokens": len(await served.tokenize(prompt, add_special_tokens=False))}
