"""llama-server's flags, for `ringmill serve`: translated, ignored with a warning if harmless, or refused."""

import json
import logging
from collections.abc import Iterator

from ringmill.actors.errors import StartupError

logger = logging.getLogger("ringmill")


def _by_flag(table: dict[str, str]) -> dict[str, str]:
    """Each key of `table` lists the spellings of one flag."""
    return {flag: value for spellings, value in table.items() for flag in spellings.split()}


_RENAMED = _by_flag(
    {
        "-m -hf -hfr --hf-repo": "--model",
        "-a --alias": "--served-model-name",
        "-c --ctx-size": "--max-model-len",
        "-t --threads": "--threads",
        "-np --parallel": "--max-num-seqs",
        "-b --batch-size": "--max-num-batched-tokens",
        "-s --seed": "--seed",
        "--pooling": "--pooling",
        "-md --model-draft --spec-draft-model -hfd -hfrd --hf-repo-draft --spec-draft-hf": "--draft-model",
        "--chat-template-file": "--chat-template",
        "--chat-template-kwargs": "--default-chat-template-kwargs",
        "--ssl-key-file": "--ssl-keyfile",
        "--ssl-cert-file": "--ssl-certfile",
        "--api-prefix": "--root-path",
    }
)
# With these values, llama-server chooses for itself, as ringmill does when a flag is left out.
_AUTOMATIC = {
    "--max-model-len": "0",
    "--threads": "-1",
    "--max-num-seqs": "-1",
    "--seed": "-1",
    "max_new_tokens": "-1",
}
# By the setting of --override-generation-config that each stands for.
_SAMPLING_DEFAULTS = _by_flag(
    {
        "--temp --temperature": "temperature",
        "--top-k": "top_k",
        "--top-p": "top_p",
        "--min-p": "min_p",
        "--repeat-penalty": "repetition_penalty",
        "-n --predict --n-predict": "max_new_tokens",
    }
)
_KV_TYPE_FLAGS = ("-ctk", "-ctv", "--cache-type-k", "--cache-type-v")
_KV_TYPES = {"f16": "float16", "f32": "float32"}
_GPU_LAYER_FLAGS = ("-ngl", "--gpu-layers", "--n-gpu-layers")
_RUNNERS = _by_flag({"--embedding --embeddings": "pooling", "--rerank --reranking": "classify"})
_FLASH_ATTENTION_FLAGS = ("-fa", "--flash-attn")

_HARMLESS_SWITCHES = """
    --jinja --mmap --no-mmap --mlock --metrics --slots --no-slots --props -cb --cont-batching --warmup
    --no-warmup --webui --no-webui --no-ui --no-context-shift --swa-full -kvu --kv-unified -nkvo
    --no-kv-offload --cache-prompt --no-mmproj -v --verbose --log-disable --log-timestamps --log-prefix
    -cmoe --cpu-moe
""".split()  # noqa: SIM905
_HARMLESS_VALUES = """
    -ub --ubatch-size -tb --threads-batch --threads-http --cache-reuse -cram --cache-ram --numa --prio
    --poll -mg --main-gpu -sm --split-mode -ot --override-tensor -ncmoe --n-cpu-moe -fit --fit -to --timeout
    -lv --verbosity --reasoning-format --keep -lm --load-mode -ngld --gpu-layers-draft --draft --draft-max
    --draft-min --draft-p-min --spec-draft-n-max --spec-draft-n-min --spec-draft-p-min -dt --defrag-thold
    -ctxcp --ctx-checkpoints
""".split()  # noqa: SIM905
# For each, the feature that ringmill lacks.
_REFUSED = _by_flag(
    {
        "--lora --lora-scaled": "adapters in GGUF; give PEFT's folder to --lora-modules",
        "-mm --mmproj": "images",
        "-ts --tensor-split --rpc": "several devices",
        "-dev --device-draft": "naming a device; set CUDA_VISIBLE_DEVICES",
        "-hff --hf-file -mu --model-url": "it; give the model as owner/repo:Q4_K_M",
        "-hft": "a token as an option; set HF_TOKEN",
        "--offline": "it as a flag; set HF_HUB_OFFLINE",
        "--api-key-file": "it; set RINGMILL_API_KEY",
        "--context-shift": "dropping the start of a full context",
        "--rope-scale --rope-freq-base --rope-freq-scale --yarn-orig-ctx": "it; use --hf-overrides",
        "--override-kv": "it; use --hf-overrides",
        "--presence-penalty --frequency-penalty --ignore-eos --grammar --grammar-file -j --json-schema "
        "--reasoning-budget --reasoning-effort -rea --reasoning": "it as a flag; it is a request field",
        "--samplers --mirostat --typical --typical-p --top-nsigma --xtc-probability --dry-multiplier "
        "--dynatemp-range --repeat-last-n": "that way of sampling",
        "--models-dir --models-preset": "it; give the models one after another, or in --config",
        "--slot-save-path": "saving KV blocks",
        "--log-file": "it; redirect the standard error",
    }
)


def without_llama_flags(words: list[str]) -> list[str]:
    """The same command in ringmill's own flags."""
    ours: list[str] = []
    ignored = []
    defaults = {}
    rest = list(reversed(words))
    while rest:
        word = rest.pop()
        flag, has_value, value = word.partition("=")
        if flag in _REFUSED:
            raise StartupError(f"{flag} cannot be honoured: ringmill does not support {_REFUSED[flag]}.")
        if flag in _RUNNERS:
            ours.append(f"--runner={_RUNNERS[flag]}")
            continue
        if flag in _HARMLESS_SWITCHES or flag in _FLASH_ATTENTION_FLAGS:
            ignored.append(flag)
            if flag in _FLASH_ATTENTION_FLAGS and rest[-1:] in (["on"], ["off"], ["auto"], ["0"], ["1"]):
                rest.pop()
            continue
        if flag not in (
            *_RENAMED,
            *_SAMPLING_DEFAULTS,
            *_KV_TYPE_FLAGS,
            *_GPU_LAYER_FLAGS,
            *_HARMLESS_VALUES,
        ):
            ours.append(word)
            continue
        if not (has_value or rest):
            raise StartupError(f"{flag} needs a value.")
        value = value if has_value else rest.pop()
        if (flag, value) == ("--reasoning-format", "none"):
            raise StartupError("--reasoning-format none cannot be honoured: a thought is always parsed out.")
        if flag in _HARMLESS_VALUES or (flag in _GPU_LAYER_FLAGS and value != "0"):
            ignored.append(flag)
        elif flag not in _SAMPLING_DEFAULTS:
            ours += _translated(flag, value)
        elif value != _AUTOMATIC.get(_SAMPLING_DEFAULTS[flag]):
            defaults[_SAMPLING_DEFAULTS[flag]] = _number(flag, value)
    if ignored:
        logger.warning("Ignoring %s: no meaning in ringmill.", ", ".join(ignored))
    if defaults and any(word.replace("_", "-").startswith("--override-generation-config") for word in ours):
        raise StartupError("Give --override-generation-config, or flags such as --temp, but not both.")
    return [*ours, f"--override-generation-config={json.dumps(defaults)}"] if defaults else ours


def _translated(flag: str, value: str) -> Iterator[str]:
    if flag in _GPU_LAYER_FLAGS:
        yield "--device=cpu"
    elif flag in _KV_TYPE_FLAGS:
        if value not in _KV_TYPES:
            raise StartupError(f"{flag} cannot be {value!r:.60}. It can be {', '.join(_KV_TYPES)}.")
        yield f"--kv-cache-dtype={_KV_TYPES[value]}"
    elif (flag, value) == ("--pooling", "rank"):
        yield "--runner=classify"
    elif value != _AUTOMATIC.get(_RENAMED[flag]):
        yield f"{_RENAMED[flag]}={value}"


def _number(flag: str, text: str) -> float:
    try:
        number = float(text)
    except ValueError:
        raise StartupError(f"{flag} must be a number, not {text!r:.60}.") from None
    return int(number) if number.is_integer() else number
