"""The peers of `ringmill bench embeddings`: python -m peers.embedders PEER MODEL FOLDER PRECISION

It first answers with the names of its variants, and then times one of them on each list of texts.
"""

import json
import sys
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import cache, partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from sentence_transformers import SentenceTransformer

from .worker import made_once, take_standard_output, threads

Embed = Callable[[list[str]], Any]
Inputs = dict[str, Any]

_BATCH_SIZES = (1, 4, 16, 32)
_CALIBRATION_TEXTS = 100


class _WholeModel(torch.nn.Module):
    """The transformer with its pooling, from tensors to a tensor, as exporters need it."""

    def __init__(self, model: Any) -> None:
        super().__init__()
        self.model = model

    def forward(self, input_ids: Any, attention_mask: Any) -> Any:
        transformer, *modules = self.model
        # transformers' own making of this mask cannot be traced.
        added = (1.0 - attention_mask[:, None, None, :].float()) * torch.finfo(torch.float32).min
        states = transformer.auto_model(input_ids=input_ids, attention_mask=added)[0]
        features = {"token_embeddings": states, "attention_mask": attention_mask}
        for module in modules:
            features = module(features)
        return features["sentence_embedding"]


class _Runtime:
    """What ONNX Runtime and OpenVINO have in common. Texts are sorted by length, to pad them least."""

    def __init__(self, model: Path, attention: str) -> None:
        self.loaded = SentenceTransformer(str(model), model_kwargs={"attn_implementation": attention})
        self._tokenizer = self.loaded.tokenizer.backend_tokenizer
        self._tokenizer.no_padding()
        self._tokenizer.no_truncation()
        self._pool = ThreadPoolExecutor(threads())
        example = self.padded([[5, 6, 7], [5, 6]])
        self.example = tuple(map(torch.from_numpy, example.values()))

    def padded(self, rows: list[list[int]]) -> Inputs:
        longest = max(map(len, rows))
        ids = [row + [self.loaded.tokenizer.pad_token_id] * (longest - len(row)) for row in rows]
        mask = np.arange(longest) < np.array([[len(row)] for row in rows])
        return {"input_ids": np.array(ids), "attention_mask": mask.astype(np.int64)}

    def tokenized(self, texts: list[str]) -> list[list[int]]:
        return [each.ids for each in self._tokenizer.encode_batch_fast(texts)]

    def variants(
        self, start: Callable[[bool], Callable[[Inputs], Any]], prefix: str = ""
    ) -> dict[str, Embed]:
        """`start` is told whether each core will run batches of its own, or all of them share each batch."""
        start = cache(start)

        def embed(size: int, a_core_each: bool, texts: list[str]) -> Any:
            rows = self.tokenized(texts)
            order = np.argsort(list(map(len, rows)))
            batches = [
                self.padded([rows[i] for i in order[at : at + size]]) for at in range(0, len(rows), size)
            ]
            results = (self._pool.map if a_core_each else map)(start(a_core_each), batches)
            return np.concatenate(list(results))[np.argsort(order)]

        return {
            f"{prefix}batches of {size}{', a core each' if a_core_each else ''}": partial(
                embed, size, a_core_each
            )
            for size in _BATCH_SIZES
            for a_core_each in (False, True)
        }


def _sentence_transformers(model: Path, *_: object) -> dict[str, Embed]:
    torch.set_num_threads(threads())
    loaded = SentenceTransformer(str(model), device="cpu")
    return {"its default, batches of 32": loaded.encode}


def _onnxruntime(model: Path, folder: Path, is_int8: bool, _: list[str]) -> dict[str, Embed]:
    import onnxruntime
    from onnxruntime.quantization import quantize_dynamic
    from onnxruntime.transformers.optimizer import optimize_model

    runtime = _Runtime(model, "eager")
    names = list(runtime.padded([[0]]))

    def export(path: Path) -> None:
        axes = {name: {0: "batch", 1: "length"} for name in names}
        whole = _WholeModel(runtime.loaded).eval()
        torch.onnx.export(
            whole, runtime.example, str(path), input_names=names, dynamic_axes=axes, dynamo=False
        )

    def start(path: Path, a_core_each: bool) -> Callable[[Inputs], Any]:
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = 1 if a_core_each else threads()
        session = onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])
        return lambda inputs: session.run(None, inputs)[0]

    plain = made_once(folder / "plain.onnx", export)
    fused = made_once(
        folder / "fused.onnx", lambda path: optimize_model(str(plain)).save_model_to_file(str(path))
    )
    variants: dict[str, Embed] = {}
    for path in (plain, fused):
        if is_int8:
            quantize = partial(quantize_dynamic, path, extra_options={"DefaultTensorType": 1})
            path = made_once(folder / f"{path.stem}-int8.onnx", quantize)
        variants |= runtime.variants(partial(start, path), f"{path.stem}, ")
    return variants


def _openvino(model: Path, _: Path, is_int8: bool, texts: list[str]) -> dict[str, Embed]:
    import nncf
    import openvino

    runtime = _Runtime(model, "sdpa")
    converted = openvino.convert_model(_WholeModel(runtime.loaded).eval(), example_input=runtime.example)
    if is_int8:
        samples = [runtime.padded([row]) for row in runtime.tokenized(texts[:_CALIBRATION_TEXTS])]
        converted = nncf.quantize(converted, nncf.Dataset(samples), model_type=nncf.ModelType.TRANSFORMER)

    def start(a_core_each: bool) -> Callable[[Inputs], Any]:
        # Left alone, it would compute in bfloat16 where the CPU can.
        properties = {"INFERENCE_PRECISION_HINT": "f32", "INFERENCE_NUM_THREADS": threads()}
        properties["NUM_STREAMS"] = str(threads() if a_core_each else 1)
        compiled = openvino.compile_model(converted, "CPU", properties)
        idle = [compiled.create_infer_request() for _ in range(threads())]

        def run(inputs: Inputs) -> Any:
            request = idle.pop()
            request.start_async(inputs)
            request.wait()
            vectors = request.get_output_tensor().data.copy()
            idle.append(request)
            return vectors

        return run

    return runtime.variants(start)


_PEERS: dict[str, Callable[..., dict[str, Embed]]] = {
    "sentence-transformers": _sentence_transformers,
    "onnxruntime": _onnxruntime,
    "openvino": _openvino,
}


def main(peer: str, model: str, folder: str, precision: str) -> None:
    answers = take_standard_output()
    variants: dict[str, Embed] = {}
    for command in map(json.loads, sys.stdin):
        if not variants:
            variants = _PEERS[peer](Path(model), Path(folder), precision == "int8", command["texts"])
            print(json.dumps(list(variants)), file=answers, flush=True)
            continue
        seconds = []
        for _ in range(command["repeats"]):
            began = time.perf_counter()
            vectors = variants[command["variant"]](command["texts"])
            seconds.append(time.perf_counter() - began)
        print(json.dumps({"seconds": seconds, "vectors": vectors.tolist()}), file=answers, flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
