"""The `ringmill` command. Each command imports its own work, so that help appears at once."""

import json
import logging
import sys
from importlib.util import find_spec
from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Context, Option

import ringmill
from ringmill.actors.errors import RingmillError, StartupError
from ringmill.options import parse_size
from ringmill.tools.flags import ENTRY_FLAG, describe_flags, flag_summary, split_engine_flags
from ringmill.tools.printable import printable
from ringmill.web.settings import ServerSettings, check_tool_call_parser

app = typer.Typer(
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)

_WHICH_MODEL = "A folder, a GGUF file, or a hub name such as owner/repo:Q4_K_M."
Model = Annotated[str, Argument(metavar="MODEL", help=_WHICH_MODEL)]
Names = Annotated[
    list[str] | None, Option("--served-model-name", metavar="NAME", help="What clients call the model.")
]
ToolCallParser = Annotated[str | None, Option(metavar="NAME", help="Overrides the model's own.")]
MaxTokens = Annotated[int | None, Option(help="The most tokens in a reply.")]
Temperature = Annotated[float | None, Option(help="0 is greedy.")]
TopP = Annotated[float | None, Option(help="Sample from this much probability.")]
TopK = Annotated[int | None, Option(help="Sample from this many tokens.")]
_WHICH_ENGINE = "Optional if only one engine runs."
Source = Annotated[str | None, Argument(metavar="[PID|FILE]", help=_WHICH_ENGINE)]
OneOfSeveral = Annotated[str | None, Option(metavar="N|NAME", help="One of a server's several models.")]
_SERVER_DEFAULTS = ServerSettings()
# vLLM's names for the kinds of thought that are parsed anyway.
_REASONING_PARSERS = (None, "qwen3", "deepseek_r1", "gemma4", "mistral", "olmo3", "openai_gptoss")


def _show_version(asked: bool) -> None:
    if asked:
        print(f"ringmill {ringmill.__version__}")
        raise typer.Exit


@app.callback()
def ringmill_command(
    _: Annotated[
        bool, Option("--version", callback=_show_version, is_eager=True, help="Show the version.")
    ] = False,
) -> None:
    """An LLM inference engine in Python, with compiled kernels for each token's work."""


@app.command(epilog=flag_summary())
def serve(
    context: Context,
    models: Annotated[list[str] | None, Argument(metavar="MODEL", help=_WHICH_MODEL)] = None,
    model_flag: Annotated[str | None, Option("--model", hidden=True)] = None,
    entries: Annotated[list[str] | None, Option(ENTRY_FLAG, hidden=True)] = None,
    host: Annotated[str, Option(metavar="HOST")] = _SERVER_DEFAULTS.host,
    port: Annotated[int, Option(metavar="N")] = _SERVER_DEFAULTS.port,
    names: Names = None,
    api_key: Annotated[
        list[str] | None,
        Option(metavar="KEY", envvar=["RINGMILL_API_KEY", "VLLM_API_KEY"], help="Or RINGMILL_API_KEY."),
    ] = None,
    allowed_origins: Annotated[list[str] | None, Option(metavar="URL", help="Turns CORS on for it.")] = None,
    ssl_certfile: Annotated[str | None, Option(metavar="FILE", help="Turns TLS on.")] = None,
    ssl_keyfile: Annotated[str | None, Option(metavar="FILE")] = None,
    tool_call_parser: ToolCallParser = None,
    reasoning_parser: Annotated[str | None, Option(hidden=True)] = None,
    root_path: Annotated[str, Option(hidden=True)] = "",
    max_body_bytes: Annotated[str, Option(metavar="SIZE")] = "32MiB",
    shutdown_timeout: Annotated[float, Option(metavar="SECONDS")] = _SERVER_DEFAULTS.shutdown_timeout,
    enable_admin_api: Annotated[bool, Option("--enable-admin-api", help="Routes for trainers.")] = False,
) -> None:
    """Serve models over OpenAI's and Anthropic's HTTP APIs."""
    from ringmill.tools.served_models import read_entry, refuse_a_key_as_a_model, serve_models, wanted_models

    named = models or ([model_flag] if model_flag else [])
    if model_flag and model_flag not in named:
        logging.getLogger("ringmill").warning("Ignoring --model, since the command line has a MODEL.")
    if not (named or entries):
        raise StartupError(f"Give MODEL. {_WHICH_MODEL}")
    in_the_file = [read_entry(json.loads(entry)) for entry in entries or ()]
    wanted = wanted_models(named, in_the_file, context.obj, names or (), tool_call_parser)
    refuse_a_key_as_a_model(sys.argv, api_key or (), wanted)
    if reasoning_parser not in _REASONING_PARSERS:
        raise StartupError(
            f"--reasoning-parser {reasoning_parser} is not supported. Leave it out: the model's own is found."
        )
    settings = ServerSettings(
        host=host,
        port=port,
        served_model_names=wanted[0].names,
        api_keys=api_key or (),
        allowed_origins=[origin for given in allowed_origins or () for origin in _origins(given)],
        ssl_certfile=ssl_certfile,
        ssl_keyfile=ssl_keyfile,
        tool_call_parser=wanted[0].tool_call_parser,
        root_path=root_path,
        max_body_bytes=parse_size(max_body_bytes, "--max-body-bytes"),
        shutdown_timeout=max(0.0, shutdown_timeout),
        enable_admin_api=enable_admin_api,
    )
    logging.getLogger("ringmill").setLevel(logging.INFO)
    serve_models(wanted, settings)


@app.command(epilog=flag_summary())
def generate(
    context: Context,
    model: Model,
    prompt: Annotated[str, Argument(metavar="PROMPT", help="The text to continue.")],
    max_tokens: MaxTokens = 128,
    temperature: Temperature = None,
    top_p: TopP = None,
    top_k: TopK = None,
    stop: Annotated[list[str] | None, Option(help="End before this text.")] = None,
) -> None:
    """Continue a prompt, streaming to the terminal."""
    from ringmill.tools import talk
    from ringmill.tools.running import run_with_engine

    params = ringmill.SamplingParams(
        max_tokens=max_tokens, temperature=temperature, top_p=top_p, top_k=top_k, stop=stop or ()
    )
    run_with_engine(model, context.obj, lambda engine: talk.generate(engine, prompt, params))


@app.command(epilog=flag_summary())
def chat(
    context: Context,
    model: Model,
    prompt: Annotated[
        str | None,
        Argument(
            metavar="[PROMPT]", help="Ask only this, after any text that is piped in. - is that text alone."
        ),
    ] = None,
    system: Annotated[str | None, Option(help="A system message.")] = None,
    reasoning_effort: Annotated[
        str | None, Option(metavar="LEVEL", help="none, low, medium or high.")
    ] = None,
    thinking_token_budget: Annotated[int | None, Option(metavar="N", help="The longest thought.")] = None,
    max_tokens: MaxTokens = None,
    temperature: Temperature = None,
    top_p: TopP = None,
    top_k: TopK = None,
) -> None:
    """Chat in the terminal."""
    from ringmill.tools import talk
    from ringmill.tools.running import run_with_engine

    params = ringmill.SamplingParams(max_tokens=max_tokens, temperature=temperature, top_p=top_p, top_k=top_k)
    thinking = {"reasoning_effort": reasoning_effort, "thinking_token_budget": thinking_token_budget}
    settings = talk.ChatSettings(system, params, thinking)
    if prompt is None:
        run_with_engine(model, context.obj, lambda engine: talk.chat(engine, settings))
    else:
        question = talk.one_question(prompt)
        run_with_engine(model, context.obj, lambda engine: talk.answer_once(engine, settings, question))


@app.command(epilog=flag_summary())
def batch(
    context: Context,
    model: Model,
    source: Annotated[Path, Option("-i", "--input-file", metavar="FILE", help="Requests, as JSON lines.")],
    target: Annotated[
        Path, Option("-o", "--output-file", metavar="FILE", help="Replies; a rerun continues it.")
    ],
    names: Names = None,
    tool_call_parser: ToolCallParser = None,
    retry_failed: Annotated[bool, Option("--retry-failed", help="Run the failed rows again.")] = False,
    ray: Annotated[str | None, Option(metavar="ADDRESS", help="Run on this Ray cluster.")] = None,
    ray_workers: Annotated[
        int | None, Option(metavar="N", min=1, help="One for each GPU or machine.")
    ] = None,
) -> None:
    """Run an OpenAI batch file."""
    from ringmill.tools.batch.command import BatchJob, run_batch

    check_tool_call_parser(tool_call_parser)
    job = BatchJob(
        model=model,
        options=context.obj,
        source=source,
        target=target,
        served_model_names=names or (),
        tool_call_parser=tool_call_parser,
        ray_address=ray,
        ray_workers=ray_workers,
        retry_failed=retry_failed,
    )
    run_batch(job)


@app.command()
def inspect(
    source: Source = None,
    as_json: Annotated[bool, Option("--json", help="Print everything, as JSON.")] = False,
    ring: Annotated[str | None, Option(metavar="NAME", help="Decode this ring's last records.")] = None,
    show_tokens: Annotated[bool, Option("--show-tokens", help="Include users' ids and text.")] = False,
    save: Annotated[Path | None, Option(metavar="FILE", help="Save a snapshot, to read elsewhere.")] = None,
    model: OneOfSeveral = None,
) -> None:
    """See inside a running engine, or a saved snapshot."""
    from ringmill.tools.inspector import commands

    commands.inspect(source, model, as_json=as_json, ring=ring, show_tokens=show_tokens, save=save)


@app.command()
def top(
    pid: Annotated[int | None, Argument(metavar="[PID]", help=_WHICH_ENGINE)] = None,
    model: OneOfSeveral = None,
) -> None:
    """Watch a running engine, live. q quits."""
    from ringmill.tools.inspector.top import run_top

    run_top(pid, model)


@app.command()
def trace(
    target: Annotated[Path, Option("-o", "--output", metavar="FILE", help="Chrome trace JSON.")],
    source: Source = None,
    model: OneOfSeveral = None,
) -> None:
    """Save the last steps, waits and GC pauses for Perfetto."""
    from ringmill.tools.inspector import commands

    commands.trace(source, model, target)


@app.command(epilog=flag_summary())
def bench(
    context: Context,
    words: Annotated[list[str] | None, Argument(metavar="[compare] [WORKLOAD]...", hidden=True)] = None,
    model: Annotated[
        str | None,
        Option(metavar="NAME", help="Also toy, random-qwen3-0.6b, random-qwen3-8b, random-qwen3.5-0.8b."),
    ] = None,
    against: Annotated[str, Option(metavar="A,B", help="Of http, off, python and the peers.")] = "",
    url: Annotated[
        list[str] | None, Option("--url", metavar="URL", help="An OpenAI-compatible server.")
    ] = None,
    rounds: Annotated[int, Option(metavar="N", min=1)] = 3,
    width: Annotated[int, Option(metavar="N", min=1, help="Of `beams`.")] = 30,
    seconds: Annotated[float, Option(metavar="N", min=1, help="Of `soak`.")] = 60,
    output: Annotated[Path, Option(metavar="DIR", help="Of `compare` and `gpu`.")] = Path("."),
    as_json: Annotated[bool, Option("--json", help="Print the figures as JSON.")] = False,
) -> None:
    """Measure this engine beside others.

    Workloads: single single-4096 batch scored beams prefill-128 prefill-512 prefill-2048 rollout
    rollout-scored crowd mixed chat chat-sampled edit.
    Or one of: setup (installs the peers), accuracy, adapters, embeddings, sharing, start,
    isolation, soak, gpu (with --device cpu, a rehearsal).
    """
    from ringmill.tools.bench.workloads import COMPARED, COMPARED_ON_GGUF, SMOL, chosen_workloads

    match words or ["single", "batch"]:
        case ["setup"]:
            from ringmill.tools.bench.peers.environment import set_up

            set_up()
        case ["soak"]:
            from ringmill.tools.bench.soak import run_soak

            raise typer.Exit(run_soak(model, context.obj, seconds))
        case ["gpu"]:
            from ringmill.tools.bench.gpu.command import report_on_gpu

            raise typer.Exit(report_on_gpu(model, context.obj, rounds, output))
        case ["accuracy"]:
            from ringmill.tools.bench.accuracy import measure_accuracy

            measure_accuracy(model or SMOL, context.obj)
        case ["adapters"]:
            from ringmill.tools.bench.adapters import measure_adapters

            measure_adapters(model or SMOL, context.obj, rounds)
        case ["embeddings"]:
            from ringmill.tools.bench.embeddings import measure_embeddings

            measure_embeddings(model, context.obj, against, rounds)
        case ["sharing"]:
            from ringmill.tools.bench.sharing import measure_sharing

            measure_sharing(model or SMOL, context.obj, rounds)
        case ["isolation"]:
            from ringmill.tools.bench.isolation import measure_isolation

            measure_isolation(model or SMOL, context.obj)
        case ["start"]:
            from ringmill.tools.bench.start import measure_start

            measure_start(model or SMOL, context.obj, rounds)
        case ["compare", *names]:
            from ringmill.tools.bench.compare import compare
            from ringmill.tools.bench.race import path_of

            usual = COMPARED_ON_GGUF if model and path_of(model).is_file() else COMPARED
            workloads = chosen_workloads(names or usual, width, model)
            model = model or next(iter(workloads.values())).model
            compare(workloads, model, context.obj, against, url or [], rounds, output)
        case names:
            from ringmill.tools.bench.measure import measure

            workloads = chosen_workloads(names, width, model)
            measure(workloads, model, context.obj, against, url or [], rounds, as_json)


@app.command(epilog=flag_summary())
def check(
    context: Context,
    model: Annotated[str | None, Option(metavar="NAME", help="Time a step of this model.")] = None,
    no_step_time: Annotated[bool, Option("--no-step-time", help="Time nothing.")] = False,
) -> None:
    """Test a backend against the reference, with no download."""
    if not find_spec("torch"):
        raise StartupError("The reference needs torch, which is not installed. Run `pip install torch`.")
    from ringmill.tools.check.command import run_check

    raise typer.Exit(run_check(model, context.obj, times_a_step=not no_step_time))


@app.command()
def options() -> None:
    """List the engine's flags."""
    print(describe_flags())


def _origins(given: str) -> list[str]:
    """vLLM takes a JSON list here. A shell often strips its quotes, so they and the brackets are optional."""
    return [origin.strip("[]\"' ") for origin in given.split(",")]


def _in_our_own_flags(words: list[str]) -> list[str]:
    """`serve` also takes the command lines of vLLM's and llama.cpp's servers."""
    if words[:1] != ["serve"]:
        return words
    from ringmill.tools.config_file import with_config_file
    from ringmill.tools.llama_flags import without_llama_flags

    return with_config_file(without_llama_flags(words))


def main() -> None:
    logging.basicConfig(format="%(asctime)s %(levelname)s %(message)s", datefmt="%H:%M:%S")
    try:
        # Each command finds the engine's options in `context.obj`.
        engine_options, arguments = split_engine_flags(_in_our_own_flags(sys.argv[1:]))
        app(arguments, prog_name="ringmill", obj=engine_options)
    except RingmillError as error:
        sys.exit(printable(f"ringmill: {error}"))
