"""Turns an adapter's tensors into the factors of the served model's targets."""

import re
from collections import defaultdict
from collections.abc import Iterator

import numpy as np

from ringmill.actors.model.adapters import Factors
from ringmill.actors.model.safetensors import canonical_name
from ringmill.actors.model.stored import STORAGE, widened
from ringmill.loading.adapters.config import LoraConfig
from ringmill.loading.adapters.modules import Module, Modules
from ringmill.loading.adapters.sources import Unchecked
from ringmill.loading.families import is_in_a_tower
from ringmill.loading.live_tensors import without_wrappers
from ringmill.shm.arrays import Floats

# Where PEFT adapts two of a module's parameters, the first is wrapped twice, and so has `.base_layer`.
_FACTOR_NAME = re.compile(r"(.+?)(?:\.base_layer)*\.lora_([AB])\.weight")
_OTHER_BASE = "It was made for another base model."


class FactorReader:
    """Checks one adapter against the served model, and reads it. A ValueError says what is wrong with it."""

    def __init__(self, adapter: Unchecked, config: LoraConfig, modules: Modules, most_rank: int) -> None:
        self._adapter = adapter
        self._config = config
        self._modules = modules
        self._most_rank = most_rank

    def read(self) -> dict[int, Factors]:
        """By target."""
        by_target: dict[int, Factors] = {}
        adapted = set()
        for own_name, a_name, b_name in self._pairs():
            name = canonical_name(own_name)
            adapted.add(name)
            if name in self._modules.fused:
                parameter, modules = self._fused_experts(name, a_name, b_name)
                own_name += f".{parameter}"
            elif name in self._modules.linear:
                modules = [self._modules.linear[name]]
                own_name = self._config.name_in_patterns(own_name)
            else:
                raise ValueError(
                    f"It adapts {own_name:.200}, and the model has no such linear layer. {_OTHER_BASE}"
                )
            by_target.update(self._factors(own_name, a_name, b_name, modules))
        if not by_target:
            raise ValueError("It has no lora_A and lora_B tensors for the language model.")
        self._check_layers(adapted)
        return dict(sorted(by_target.items()))

    def _pairs(self) -> Iterator[tuple[str, str, str]]:
        """Each adapted module's name in the trainer's model, and the names of its two tensors."""
        for name, (tensor, _) in self._adapter.tensors.items():
            if is_in_a_tower(canonical_name(without_wrappers(name))):
                continue
            if not (found := _FACTOR_NAME.fullmatch(name)):
                self._check_is_of_the_base(name, tensor.shape)
                continue
            partner = f"{name[: found.start(2)]}{'B' if found[2] == 'A' else 'A'}.weight"
            if partner not in self._adapter.tensors:
                raise ValueError(f"It has {name:.200}, but not {partner:.200}.")
            if found[2] == "A":
                yield without_wrappers(found[1]), name, partner

    def _check_is_of_the_base(self, name: str, shape: tuple[int, ...]) -> None:
        """Beside an adapted head, PEFT saves the head's own weights, which training has left as they were."""
        if "lora_embedding_" in name:
            raise ValueError(f"It has {name:.200}, and only linear layers can be adapted, not embeddings.")
        module = self._modules.linear.get(canonical_name(without_wrappers(name)).removesuffix(".weight"))
        if not (module and name.endswith(".base_layer.weight")):
            raise ValueError(
                f"It has {name:.200}, which is no part of a plain LoRA. If that is the base model's own, "
                "save the adapter with save_embedding_layers=False."
            )
        if shape != (module.columns, module.depth):
            raise ValueError(f"{name:.200} has the shape {list(shape)}. {_OTHER_BASE}")

    def _fused_experts(self, holder: str, a_name: str, b_name: str) -> tuple[str, list[Module]]:
        """PEFT's names do not say which of the experts' parameters a pair adapts, but their shapes do."""
        sides = self._shape(a_name)[1:] + self._shape(b_name)[:1]
        for parameter, modules in self._modules.fused[holder].items():
            if sides == (modules[0].depth, modules[0].columns):
                return parameter, modules
        raise ValueError(
            f"{a_name:.200} fits neither matrix of the model's experts. It was made for another base model, "
            "or by an earlier PEFT that stored experts the other way round."
        )

    def _factors(
        self, name: str, a_name: str, b_name: str, modules: list[Module]
    ) -> Iterator[tuple[int, Factors]]:
        """Fused experts have several modules, whose ranks lie one after another in A, and in turns in B."""
        rank = self._config.rank(name)
        if rank > self._most_rank:
            raise ValueError(
                f"Its rank at {name:.200} is {rank:,}; the limit is {self._most_rank:,} (--max-lora-rank)."
            )
        count = len(modules)
        a = self._read(a_name, (count * rank, modules[0].depth)).reshape(count, rank, -1)
        b = self._read(b_name, (modules[0].columns, rank * count)).reshape(-1, rank, count)
        with np.errstate(over="ignore", invalid="ignore"):
            b = b * np.float32(self._config.scale(name))
        if not (np.isfinite(a).all() and np.isfinite(b).all()):
            raise ValueError(
                f"It has NaN or infinity at {name:.200}. Use one from before its training diverged."
            )
        for expert, module in enumerate(modules):
            for target, outputs in module.outputs.items():
                yield target, Factors(a[expert].T[module.inputs], b[outputs, :, expert].T)

    def _shape(self, name: str) -> tuple[int, ...]:
        return self._adapter.tensors[name][0].shape

    def _read(self, name: str, shape: tuple[int, int]) -> Floats:
        tensor, read = self._adapter.tensors[name]
        if tensor.shape != shape:
            raise ValueError(
                f"{name:.200} has the shape {list(tensor.shape)}, but the model and the adapter's config "
                f"imply {list(shape)}. It was made for another base model, or with another rank."
            )
        if tensor.dtype not in STORAGE:
            raise ValueError(f"{name:.200} is {tensor.dtype}. Use {', '.join(STORAGE)}.")
        return widened(read())

    def _check_layers(self, adapted: set[str]) -> None:
        """A base with fewer layers of the same width would fit in every other way."""
        by_kind = defaultdict(set)
        for name in filter(self._config.covers, self._modules.linear):
            by_kind[re.sub(r"\.\d+\.", ".", name)].add(name)
        for names in by_kind.values():
            if names & adapted and names - adapted:
                raise ValueError(
                    f"It lacks {min(names - adapted)}, which its target_modules cover. {_OTHER_BASE}"
                )
