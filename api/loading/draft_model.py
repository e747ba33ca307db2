"""Reads the model that --draft-model names, and checks that it can draft for the main one."""

import dataclasses
from collections.abc import Callable
from typing import NamedTuple, Self

from msgspec.structs import replace

from ringmill.actors.config import EngineConfig
from ringmill.actors.errors import StartupError
from ringmill.loading.finding import find_model
from ringmill.loading.finite import check_file
from ringmill.loading.held_files import HeldFiles
from ringmill.loading.inventory import Inventory
from ringmill.loading.source import Source, open_source
from ringmill.loading.tokenizer import Tokenizer
from ringmill.options import EngineOptions

_MOST_PARAMETERS_IN_CACHE = 10**7  # A smaller model waits for no memory, so rounding would gain nothing.
_MOST_UNSHARED = 0.01  # the share of its ordinary tokens that only one of the two models may have


class DraftSource(NamedTuple):
    """A draft model whose files have been read, and that has yet to be fitted to the machine."""

    name: str
    source: Source
    inventory: Inventory

    @classmethod
    def open(cls, options: EngineOptions, main_tokenizer: Tokenizer, progress: Callable[[str], None]) -> Self:
        name = str(options.draft_model)
        source = open_source(find_model(name, None, progress, options.download_dir))
        checkpoint = source.checkpoint
        inventory = Inventory(source.model, checkpoint)
        source.check_unused(checkpoint.tensors.keys() - checkpoint.used.keys())
        try:
            tokenizer = Tokenizer(source.tokenizer_files(), source.model.vocab_size)
        except StartupError:
            if not options.tokenizer:  # With it, the user has said what both models' tokenizer is.
                raise
        else:
            _check_same_tokens(name, tokenizer, main_tokenizer)
        return cls(name, source, inventory)

    def options_from(self, main: EngineOptions, backend: str) -> EngineOptions:
        """The main model's options, but for how the weights are rounded.

        A draft model's step is mostly the reading of its weights, and in int8 it guesses nearly as well.
        """
        is_large = self.source.model.parameters > _MOST_PARAMETERS_IN_CACHE
        rounds = backend == "cpu" and is_large and not self.inventory.is_quantized
        return dataclasses.replace(main, quantization=(main.quantization or "int8") if rounds else None)

    def hold(self, config: EngineConfig, held_files: HeldFiles) -> EngineConfig:
        """Hold its files open and check their values. Returns its config with those files."""
        checkpoint = self.source.checkpoint
        for path in checkpoint.paths:
            check_file(held_files.hold(path, is_draft=True), checkpoint.used, config)
        return replace(config, weight_files=tuple(held_files.draft_files))


def _check_same_tokens(name: str, draft: Tokenizer, main: Tokenizer) -> None:
    """Ids pass between the two models as they are, so each that is text must be the same text in both.

    A few may be missing or special in one, since a fine-tune often adds some. And models of one family
    are padded with different numbers of unused ids.
    """
    ours, theirs = ({id for id in range(len(each.spellings)) if _is_text(each, id)} for each in (draft, main))
    if unlike := [id for id in ours & theirs if draft.spellings[id] != main.spellings[id]]:
        id = min(unlike)
        difference = f"id {id} is {draft.piece(id)!r:.60} there and {main.piece(id)!r:.60} here"
    elif len(ours ^ theirs) > _MOST_UNSHARED * len(theirs):
        difference = f"it has {len(ours):,} ordinary tokens, and the main model {len(theirs):,}"
    else:
        return
    raise StartupError(
        f"The draft model {name} has another tokenizer than the main model: {difference}. "
        "Give --draft-model a model of the same family."
    )


def _is_text(tokenizer: Tokenizer, token: int) -> bool:
    is_padding = not tokenizer.spellings[token] or tokenizer.piece(token) == f"[PAD{token}]"
    return not (is_padding or tokenizer.vocabulary.special[token])
