"""Workers and replicas on a local Ray, against one engine."""

import json
import socket
import subprocess
import tempfile
from pathlib import Path

import httpx
import numpy as np
import openai
import psutil
import pytest

from ringmill import SamplingParams
from ringmill.shm.cache import cache_root
from support.live import RINGMILL, run_command, wait_for
from support.poolers import TEXTS, their_embedder, their_reranker

pytestmark = pytest.mark.slow

PARAMS = SamplingParams(n=2, seed=3, max_tokens=6, logprobs=2)
OPTIONS = {"max_num_seqs": 8, "kv_cache_memory_bytes": "16MiB"}


@pytest.fixture(scope="module")
def ray():
    def keep_to_loopback():
        """Serve's replicas would listen on every interface, and have no setting for it."""
        from ray._common import tls_utils

        listen = tls_utils.add_port_to_grpc_server
        tls_utils.add_port_to_grpc_server = lambda server, at: listen(server, at.replace("[::]", "127.0.0.1"))

    with pytest.MonkeyPatch.context() as patch, tempfile.TemporaryDirectory() as scratch:
        # Serve replaces a proxy that takes more than 5 s to start, as one does on a busy machine.
        patch.setenv("RAY_SERVE_PROXY_READY_CHECK_TIMEOUT_S", "60")
        # Even with its statistics off, Ray asks the clouds' metadata services, unless it finds this file.
        patch.setenv("RINGMILL_CACHE_DIR", str(cache_root()))
        patch.setenv("HOME", scratch)
        Path(scratch, "ray_bootstrap_config.yaml").write_text("max_workers: 0")
        import ray

        # Unless the settings in conftest.py took hold, Ray would listen on this machine's own address.
        assert not ray._private.ray_constants.ENABLE_RAY_CLUSTER
        ray.init(
            "local",
            num_cpus=2,
            num_gpus=0,
            include_dashboard=False,
            object_store_memory=100 << 20,
            _node_ip_address="127.0.0.1",
            _temp_dir=scratch,
            runtime_env={"worker_process_setup_hook": keep_to_loopback},
        )
        yield ray
        ray.shutdown()


def engines_in(title):
    """This test's Ray workers that have an engine."""
    workers = [
        each for each in psutil.Process().children(recursive=True) if title in " ".join(command_line(each))
    ]
    return [worker for worker in workers if len(worker.children()) == 3]


def command_line(process):
    try:
        return process.cmdline()
    except psutil.Error:
        return []


def test_released_names_import_from_where_they_were(ray):
    from ringmill.ray import Generate, Placement, generate
    from ringmill.web.replicas import Replica, build

    assert all(map(callable, (Generate, Placement.plan, generate, Replica, build)))


@pytest.mark.parametrize(
    ("options", "workers"),
    [
        ({}, 8),
        ({"quantization": "int4"}, 1),
        ({"quantization": "int4", "device": "cuda"}, 8),
        ({"quantization": "int4", "backend": "triton"}, 8),
        ({"backend": "cpu"}, 1),
    ],
)
def test_there_is_a_worker_for_each_gpu_unless_the_engine_would_use_the_cpu(
    ray, monkeypatch, options, workers
):
    from ringmill.ray import Placement

    monkeypatch.setattr(ray, "nodes", lambda: [{"Alive": True, "Resources": {"CPU": 64, "GPU": 8}}])
    placement = Placement.plan(None, options)
    assert (placement.workers, "num_gpus" in placement.resources) == (workers, workers == 8)


def test_two_data_workers_give_one_engines_rows_though_one_is_killed(ray, tiny, llm):
    import ringmill.ray

    prompts = [f"the wheel {number}" for number in range(600)]
    prompts[7] = ""
    dataset = ray.data.from_items(
        [{"id": id, "prompt": text} for id, text in enumerate(prompts)], override_num_blocks=60
    )
    rows = []
    for row in ringmill.ray.generate(dataset, tiny, PARAMS, workers=2, batch_size=10, **OPTIONS).iter_rows():
        rows.append(row)
        if len(rows) == 1:
            wait_for(lambda: engines_in("Generate"))[0].kill()
    rows.sort(key=lambda row: (row["id"], row["sample"]))
    refused = rows.pop(14)
    assert refused["id"] == 7
    assert "empty" in refused["error"]
    outputs = [
        output for result in llm.generate(list(filter(None, prompts)), PARAMS) for output in result.outputs
    ]
    for row, output in zip(rows, outputs, strict=True):
        assert (row["sample"], row["generated_text"]) == (output.index, output.text)
        np.testing.assert_array_equal(row["token_ids"], output.token_ids, strict=True)
        np.testing.assert_array_equal(row["top_logprobs"], output.logprobs.top_logprobs, strict=True)


def test_the_stages_that_pool(ray, pooler):
    import ringmill.ray

    texts = [*TEXTS, "a " * 500]
    dataset = ray.data.from_items([{"text": text} for text in texts], override_num_blocks=1)
    *rows, refused = ringmill.ray.embed(dataset, pooler("bert"), prompt_name="query", threads=1).take_all()
    expected = their_embedder(pooler("bert")).encode(TEXTS, prompt_name="query")
    np.testing.assert_allclose([row["embedding"] for row in rows], expected, atol=1e-5)
    assert [(row["text"], row["error"]) for row in rows] == [(text, "") for text in TEXTS]
    assert "truncate_prompt_tokens" in refused["error"]
    assert np.isnan(refused["embedding"]).all()

    stage = ringmill.ray.Pool(pooler("bert-reranker"), "rerank", ["query", "document"])
    scores = stage({"query": np.array(TEXTS[::-1], object), "document": np.array(TEXTS, object)})["score"]
    pairs = list(zip(TEXTS[::-1], TEXTS, strict=True))
    np.testing.assert_allclose(scores, their_reranker(pooler("bert-reranker")).predict(pairs), atol=1e-5)


def test_a_batch_file_loses_and_doubles_no_row_when_a_worker_is_killed(ray, tiny, server, tmp_path):
    bodies = [{"prompt": f"the {number}", "seed": number, "max_tokens": 20} for number in range(2000)]
    lines = [{"custom_id": str(body["seed"]), "url": "/v1/completions", "body": body} for body in bodies]
    source = tmp_path / "in.jsonl"
    target = tmp_path / "out.jsonl"
    source.write_text("\n".join(map(json.dumps, lines)))
    address = ray.get_runtime_context().gcs_address
    flags = ["-i", source, "-o", target, "--ray", address, "--ray-workers", "2", "--max-num-seqs", "4"]
    with subprocess.Popen([*RINGMILL, "batch", tiny, *flags]) as run:
        wait_for(lambda: run.poll() is not None or (target.exists() and target.stat().st_size))
        engines_in("ray::Worker")[0].kill()
        assert len(target.read_bytes().splitlines()) < len(lines)
    assert run.returncode == 0
    rows = [json.loads(line) for line in target.read_bytes().splitlines()]
    assert [row["custom_id"] for row in rows] == [line["custom_id"] for line in lines]
    for row, body in list(zip(rows, bodies, strict=True))[::20]:
        assert row["response"]["body"]["choices"] == server.complete(**body)["choices"]

    # The workers' settings are those of an engine here, and a worker with others is refused.
    assert run_command("batch", tiny, "-i", source, "-o", target).returncode == 0
    unfinished = target.read_bytes()[:-20]
    target.write_bytes(unfinished)
    # Unlike run_command, this inherits the fixture's HOME, which has Ray's token.
    command = [*RINGMILL, "batch", tiny, *flags, "--ray-workers", "1", "--seed", "1"]
    refused = subprocess.run(command, capture_output=True, text=True)
    assert "They differ in --seed" in refused.stderr
    assert target.read_bytes() == unfinished


def test_replicas_serve_the_openai_routes_and_their_streams(ray, tiny, server):
    from ray import serve

    from ringmill.web.replicas import build

    with socket.create_server(("127.0.0.1", 0)) as free:
        url = f"http://127.0.0.1:{free.getsockname()[1]}"
    serve.start(http_options={"host": "127.0.0.1", "port": int(url.rpartition(":")[2])})
    try:
        # `serve run` gives every value as text.
        arguments = {"model": tiny, "replicas": "2", "served_model_name": "tiny", "api_key": "0000"}
        options = {"enable_prefix_caching": "false", "gpu_memory_utilization": "0.5"}
        serve.run(build(arguments | options | {name: str(value) for name, value in OPTIONS.items()}))
        replicas = engines_in("ServeReplica")
        assert len(replicas) == 2
        sockets = [each for replica in replicas for each in replica.net_connections()]
        assert sockets
        assert all(each.laddr.ip.endswith("127.0.0.1") for each in sockets)
        client = openai.OpenAI(base_url=f"{url}/v1", api_key="0000", max_retries=0)
        for seed in range(4):
            asked = {
                "model": "tiny",
                "messages": [{"role": "user", "content": "the"}],
                "seed": seed,
                "max_tokens": 40,
            }
            expected = server.client.chat.completions.create(**asked).choices[0].message.content
            assert client.chat.completions.create(**asked).choices[0].message.content == expected
            chunks = client.chat.completions.create(**asked, stream=True)
            assert "".join(chunk.choices[0].delta.content or "" for chunk in chunks) == expected
        with pytest.raises(openai.BadRequestError, match="empty"):
            client.completions.create(model="tiny", prompt="")
        assert httpx.get(f"{url}/v1/models", trust_env=False).status_code == 401
        assert 'enable_prefix_caching="False"' in httpx.get(f"{url}/metrics", trust_env=False).text
    finally:
        serve.shutdown()
