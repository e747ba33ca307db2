import functools

import pytest

from ringmill.options import EngineOptions
from ringmill.startup import load_model
from support.chats import Chat
from support.templates import BY_DIALECT


@pytest.fixture(scope="session")
def model(tiny):
    return load_model(str(tiny), EngineOptions(), print)


@pytest.fixture(scope="session")
def chat_with(model):
    """Takes a dialect's name, or a template."""
    return functools.cache(lambda template: Chat(model, BY_DIALECT.get(template, template)))
