"""The heads of transformers' sequence classifiers, which are cross-encoders and reward models too."""

from ringmill.actors.errors import StartupError
from ringmill.actors.model.config import ModelConfig
from ringmill.actors.model.pooler import Activation, Dense
from ringmill.loading.families import Settings
from ringmill.loading.pooling.saved import activation_named

_MOST_LABELS = 1 << 16


def read_labels(settings: Settings) -> tuple[str, ...]:
    names = settings.get("id2label") or {}
    count = (len(names) or settings.get("num_labels", 2)) if isinstance(names, dict) else 0
    if type(count) is not int or not 0 < count <= _MOST_LABELS:
        raise StartupError(f"In config.json, id2label or num_labels must give 1 to {_MOST_LABELS:,} labels.")
    by_id = {str(id): str(name) for id, name in names.items()}
    return tuple(by_id.get(str(id), f"LABEL_{id}") for id in range(count))


def classifier_head(settings: Settings, model: ModelConfig, labels: int) -> list[Dense]:
    """An encoder's takes its first position, and a decoder's its last."""
    hidden = model.hidden_size
    if not model.is_encoder:
        return [Dense("score", hidden, labels, biased=False)]
    is_bert = settings["model_type"] == "bert"
    first, second = ("pooler.dense", "classifier") if is_bert else ("classifier.dense", "classifier.out_proj")
    return [Dense(first, hidden, hidden, True, Activation.TANH), Dense(second, hidden, labels, biased=True)]


def token_head(model: ModelConfig, token_ids: tuple[int, ...]) -> Dense:
    """Scores a text by how much likelier a language model finds one next token than another."""
    if model.is_encoder or model.logit_cap or not all(0 <= id < model.vocab_size for id in token_ids):
        raise StartupError("LogitScore needs a decoder without soft-capping, and ids from its vocabulary.")
    name = model.names.embeddings if model.tied_embeddings else model.names.head
    return Dense(name, model.hidden_size, 1, biased=False, token_ids=token_ids)


def usual_activation(settings: Settings, labels: int) -> Activation:
    """The one that sentence-transformers has named in config.json, or else that of transformers' pipeline."""
    own = settings.get("sentence_transformers")
    named = own.get("activation_fn") if isinstance(own, dict) else None
    if named := named or settings.get("sbert_ce_default_activation_function"):
        return activation_named(str(named), "config.json")
    if labels == 1 or settings.get("problem_type") == "multi_label_classification":
        return Activation.SIGMOID
    return Activation.NONE if settings.get("problem_type") == "regression" else Activation.SOFTMAX
