"""OpenAI's protocol: the bodies that it takes, and the replies and events that it gives.

A streamed completion passes through these files, in this order:

1. routes.py takes the body's bytes from the socket, and has ../router.py choose its model.
2. service.py decodes them (protocol.py), has the engine prepare a Request, and returns a Reply.
3. ../responding.py starts the request, and gives Quart `Reply.events` as the response's body.
4. ../replies.py waits for the request's new tokens, and replies.py wraps each chunk in a server-sent event.
5. completions.py or chat.py shapes the event's choice, and token_writer.py writes its ids and logprobs.
"""
