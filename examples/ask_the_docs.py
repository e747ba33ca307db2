"""Answers a question from ringmill's own docs, with three models behind one server.

ringmill serve --config examples/ask_the_docs.yaml
python examples/ask_the_docs.py "Which port does the server listen on by default?" [URL]
"""

import sys
from pathlib import Path

import numpy as np
import openai

CANDIDATES = 20  # The embedder finds this many passages,
SOURCES = 3  # and the reranker keeps the best of them.
CUT_TO_FIT = {"truncate_prompt_tokens": -1}


def read_passages() -> list[str]:
    """Each paragraph of the docs, and each row of their tables."""
    passages = []
    for page in sorted(Path(__file__).parent.parent.glob("docs/*.md")):
        for block in page.read_text(encoding="utf-8").split("\n\n"):
            passages += block.splitlines()[2:] if block.startswith("|") else [block]
    return [passage for passage in passages if len(passage.split()) > 8]


def main(question: str, url: str = "http://127.0.0.1:8000/v1") -> None:
    client = openai.OpenAI(base_url=url, api_key="none")
    passages = read_passages()

    reply = client.embeddings.create(model="embedder", input=[question, *passages], extra_body=CUT_TO_FIT)
    vectors = np.array([item.embedding for item in reply.data])
    nearest = np.argsort(-vectors[1:] @ vectors[0])[:CANDIDATES]

    # OpenAI has no reranking, but its client can post to any route.
    body = {"model": "reranker", "query": question, "documents": [passages[at] for at in nearest]}
    ranked = client.post("/rerank", body=body | {"top_n": SOURCES} | CUT_TO_FIT, cast_to=dict[str, object])
    sources = "\n\n".join(result["document"]["text"] for result in ranked["results"])
    print(f"From the docs:\n\n{sources}\n\nAnswer:")

    prompt = f"{sources}\n\nAnswer in one sentence, from the text above. {question}"
    messages = [{"role": "user", "content": prompt}]
    for chunk in client.chat.completions.create(
        model="chat", messages=messages, temperature=0, max_tokens=80, stream=True
    ):
        print(chunk.choices[0].delta.content or "", end="", flush=True)
    print()


if __name__ == "__main__":
    if len(sys.argv) < 2:
        sys.exit(__doc__)
    main(*sys.argv[1:])
