"""TRL's own GRPOTrainer, sampling from a real engine."""

import datasets
import numpy as np
import peft
import pytest
import torch
import transformers
import trl

import ringmill
import ringmill.trl
from ringmill import RequestError, SamplingParams
from support import oracle
from support.adapters import logprob_error, peft_model

pytestmark = pytest.mark.slow

TEMPERATURE = 0.7


@pytest.fixture(scope="module")
def engine(checkpoint):
    with ringmill.LLM(checkpoint("qwen3"), enable_lora=True, max_num_seqs=16) as engine:
        yield engine


# The adapter comes first, while the engine still has the base that it is trained on.
@pytest.mark.parametrize("lora", [True, False])
def test_every_rollout_has_the_logprobs_of_the_trainers_model_of_that_step(
    engine, checkpoint, tmp_path, lora
):
    folder = checkpoint("qwen3")
    engine.update_weights(folder)
    rollout = ringmill.trl.rollout(engine)
    gaps = []
    drifts = []

    @torch.no_grad()
    def checked_rollout(prompts, trainer):
        rolled = rollout(prompts, trainer)
        assert len({tuple(ids) for ids in rolled["completion_ids"]}) == len(prompts) == 8
        for prompt, completion, sampled in zip(*rolled.values(), strict=True):
            ids = torch.tensor([prompt + completion])
            for model, errors in ((trainer.model, gaps), (oracle.reference(folder), drifts)):
                logprobs = (model(ids).logits[0, len(prompt) - 1 : -1] / TEMPERATURE).log_softmax(-1)
                errors.append(np.abs(logprobs[range(len(completion)), completion].numpy() - sampled).max())
        return rolled

    texts = ["the miller", "the wheel turns"]
    prompts = [[{"role": "user", "content": text}] for text in texts] if lora else texts
    sampling = {"num_generations": 4, "max_completion_length": 6, "temperature": TEMPERATURE, "top_k": 300}
    quiet = {"report_to": "none", "save_strategy": "no", "disable_tqdm": True}
    plain = {"bf16": False, "use_cpu": True, "gradient_checkpointing": False}
    trainer = trl.GRPOTrainer(
        model=transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32),
        processing_class=transformers.AutoTokenizer.from_pretrained(folder, pad_token="<unk>"),
        args=trl.GRPOConfig(
            tmp_path,
            max_steps=3,
            per_device_train_batch_size=8,
            learning_rate=3e-3,
            **sampling | quiet | plain,
        ),
        reward_funcs=lambda completion_ids, **_: [float(ids[0]) for ids in completion_ids],
        train_dataset=datasets.Dataset.from_dict({"prompt": prompts}),
        peft_config=peft.LoraConfig(target_modules="all-linear") if lora else None,
        rollout_func=checked_rollout,
    )
    version = engine.weight_version
    trainer.train()
    assert len(gaps) == 24
    assert max(gaps) < 1e-3
    assert max(drifts[:8]) < 1e-3 < 0.02 < max(drifts[-8:])
    assert engine.weight_version - version == (0 if lora else 3)

    trainer.args.generation_kwargs = {"suppress_tokens": [5]}
    with pytest.raises(RequestError, match="suppress_tokens"):
        rollout(prompts, trainer)


def test_an_update_takes_the_names_that_peft_ddp_and_compile_give(engine, checkpoint, caplog):
    model = peft_model(checkpoint("qwen3"), modules_to_save=["lm_head"])
    model.base_model.model.lm_head.modules_to_save["default"].weight.data *= 1.5
    layers = model.base_model.model.model.layers
    layers[1] = torch.compile(layers[1], backend="eager")
    with pytest.raises(RequestError, match="load_adapter"):
        engine.update_weights({name: each for name, each in model.named_parameters() if "lora_" in name})
    head = "base_model.model.lm_head.modules_to_save"
    with pytest.raises(RequestError, match="one of several tensors for lm_head"):
        engine.update_weights({f"{head}.{name}.weight": torch.zeros(403, 72) for name in ("default", "ref")})
    model.merge_adapter()
    wrapped = torch.nn.DataParallel(torch.compile(model))  # It names its module as DDP does.
    engine.update_weights(wrapped.named_parameters())
    assert "LoRA tensors are not applied" in caplog.text
    (result,) = engine.generate([5, 6, 7], SamplingParams(max_tokens=3, ignore_eos=True, logprobs=5))
    with torch.compiler.set_stance("force_eager"):
        assert (
            logprob_error(model, result) < 1e-3 < logprob_error(oracle.reference(checkpoint("qwen3")), result)
        )
