"""The tokens that a folder lists outside tokenizer.json, which transformers adds to the tokenizer."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self

from tokenizers import AddedToken, Tokenizer

from ringmill.actors.errors import StartupError
from ringmill.loading.files import read_json

# The order in which transformers numbers the named tokens that are new. Those with other names come after.
_USUAL_NAMES = ("bos_token", "eos_token", "unk_token", "sep_token", "pad_token", "cls_token", "mask_token")
_FLAGS = ("single_word", "lstrip", "rstrip", "normalized", "special")
_END_OF_TEXT = "<|endoftext|>"
# The names that a tokenizer class of transformers fills in, by how its own name or the model's type begins.
_CLASS_DEFAULTS = {
    ("LlamaTokenizer",): {"bos_token": "<s>", "eos_token": "</s>", "unk_token": "<unk>"},
    ("Gemma", "gemma3"): {"bos_token": "<bos>", "eos_token": "<eos>", "pad_token": "<pad>"},
    ("GPT2", "gpt2"): dict.fromkeys(("bos_token", "eos_token", "unk_token"), _END_OF_TEXT),
    ("Qwen", "qwen"): dict.fromkeys(("eos_token", "unk_token", "pad_token"), _END_OF_TEXT),
}


@dataclass(frozen=True)
class ListedTokens:
    """What a folder's other files say of its tokens. For a GGUF file there is nothing to say."""

    overriding: list[AddedToken] = field(default_factory=list)  # Their flags win over tokenizer.json's.
    others: list[AddedToken] = field(default_factory=list)  # These count only if they are not added tokens.
    special: frozenset[str] = frozenset()  # the texts of those that are special whatever their flags say
    defaults: dict[str, str] = field(default_factory=dict)  # by name, for the names that the config lacks

    @classmethod
    def read(cls, folder: Path, config: dict[str, Any]) -> Self:
        """`config` is the tokenizer's."""
        by_id = config.get("added_tokens_decoder")
        named = named_tokens(config)
        extra = config.get("extra_special_tokens") or config.get("additional_special_tokens")
        try:
            special = [_token(value, special=True) for value in named.values()]
            if isinstance(extra, list):
                special += [_token(value, special=True) for value in extra]
            texts = {token.content for token in special}
            ids = read_json(folder / "added_tokens.json") if by_id is None else {}
            plain = [AddedToken(text, special=text in texts) for text in sorted(ids, key=ids.__getitem__)]
            overriding = [_token(by_id[id]) for id in sorted(by_id, key=int)] if by_id else []
        except (TypeError, ValueError, KeyError) as error:
            raise StartupError(
                f"{folder} lists a token that makes no sense ({error}). "
                "Check tokenizer_config.json, special_tokens_map.json and added_tokens.json."
            ) from None
        always_special = frozenset(map(text_of, named.values()))
        return cls(overriding, plain + special, always_special, _class_defaults(folder, config))

    def add_to(self, tokenizer: Tokenizer, vocab_size: int) -> bool:
        """Returns whether that changed it. As in transformers, a new token takes the next free id."""
        own = {token.content: token for token in tokenizer.get_added_tokens_decoder().values()}
        wanted = own | {token.content: token for token in self.overriding}
        for token in self.others:
            wanted.setdefault(token.content, token)
        for text in self.special:
            wanted[text] = AddedToken(text, **_flags(wanted[text]) | {"special": True})
        changed = [
            token for text, token in wanted.items() if text not in own or _flags(token) != _flags(own[text])
        ]
        if not changed:
            return False
        # A token that the model has no row for stays plain text, where transformers would fail on its id.
        new = [token.content for token in changed if tokenizer.token_to_id(token.content) is None]
        without_rows = set(new[max(0, vocab_size - tokenizer.get_vocab_size()) :])
        tokenizer.add_tokens([token for token in changed if token.content not in without_rows])
        return True


def named_tokens(config: dict[str, Any]) -> dict[str, Any]:
    """Those like `bos_token`, which are a chat template's variables. Each is a text, or an object."""
    found = dict.fromkeys(_USUAL_NAMES) | {name: config[name] for name in config if name.endswith("_token")}
    for group in ("model_specific_special_tokens", "extra_special_tokens"):
        if isinstance(config.get(group), dict):
            found |= config[group]
    return {name: token for name, token in found.items() if token and isinstance(token, str | dict)}


def text_of(token: str | dict[str, Any]) -> str:
    return token if isinstance(token, str) else str(token.get("content", ""))


def _token(given: str | dict[str, Any], **flags: bool) -> AddedToken:
    if isinstance(given, str):
        return AddedToken(given, **flags)
    return AddedToken(given["content"], **{flag: given[flag] for flag in _FLAGS if flag in given} | flags)


def _flags(token: AddedToken) -> dict[str, bool]:
    return {flag: getattr(token, flag) for flag in _FLAGS}


def _class_defaults(folder: Path, config: dict[str, Any]) -> dict[str, str]:
    kind = str(config.get("tokenizer_class") or read_json(folder / "config.json").get("model_type"))
    defaults = next((names for starts, names in _CLASS_DEFAULTS.items() if kind.startswith(starts)), {})
    return {name: text for name, text in defaults.items() if name not in config}
