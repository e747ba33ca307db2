"""Joins a loaded model to its chat template, since loading/ knows nothing of chat."""

from dataclasses import dataclass
from typing import Self

from ringmill.chat.template import ChatTemplate
from ringmill.loading.model import Model


@dataclass(frozen=True)
class ChatModel(Model):
    """A model with the template that turns a conversation into its prompt."""

    chat_template: ChatTemplate

    @classmethod
    def from_model(cls, model: Model) -> Self:
        template = ChatTemplate(model.tokenizer, model.options.chat_template)
        return cls(**vars(model), chat_template=template)
