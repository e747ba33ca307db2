"""Finds which of a server's models a request is for."""

from collections import Counter
from collections.abc import Sequence

import msgspec

from ringmill.actors.errors import RequestError, StartupError
from ringmill.loading.model import TASK_WORDS
from ringmill.web.errors import HttpError
from ringmill.web.http import request_body
from ringmill.web.openai.service import Service
from ringmill.web.replies import Json


class _Addressed(msgspec.Struct):
    """The one field of a body that is needed here. Decoding skips the rest."""

    model: str | None = None


class Router:
    """A server's models, of which the first is the default. Its limits on a body hold for them all."""

    def __init__(self, services: Sequence[Service]) -> None:
        self.services = list(services)
        self.default = services[0]
        self.engines = [service.engine for service in services]
        check_distinct([[*service.names, *service.engine.adapters] for service in services])

    def find(self, name: str | None) -> Service | None:
        """The model that has this name, or an adapter of this name."""
        if not name:
            return self.default
        return next(
            (each for each in self.services if name in each.names or name in each.engine.adapters), None
        )

    def choose(self, name: str | None, task: str | None = None) -> Service:
        """As `find`, but it raises unless there is such a model and it can do the task."""
        service = self.find(name)
        if service is None:
            served = ", ".join(each.names[0] for each in self.services)
            raise HttpError(
                404, f"The model {name:.200} is not served here. This server has {served}.", "model"
            )
        if task and (refusal := service.engine.model.why_not(task, name or service.names[0])):
            working = [each for each in self.services if not each.engine.failure]
            able = [each.names[0] for each in working if task in each.engine.model.tasks]
            cure = f"Set model to {' or '.join(able)}." if able else f"No model here can {TASK_WORDS[task]}."
            raise RequestError(f"{refusal} {cure}", "model")
        return service

    async def take_request(self, task: str | None = None) -> tuple[Service, bytes]:
        """Read the body of the HTTP request at hand, and choose its model."""
        data = await request_body(self.default.engine)
        if len(self.services) == 1 and (task is None or task in self.default.engine.model.tasks):
            return self.default, data  # It checks the name itself, so the body need not be decoded twice.
        return self.choose(self.default.served.read_body(data, _Addressed).model, task), data

    def models(self, name: str | None = None) -> Json:
        """The list of models and adapters, or the one with this name."""
        if name is not None:
            return self.choose(name).model_cards()[name]
        cards = [card for service in self.services for card in service.model_cards().values()]
        return {"object": "list", "data": cards}

    def health(self) -> Json:
        """With several models, the status is theirs if they all have the same, and else `degraded`."""
        if len(self.services) == 1:
            return {"status": self.default.engine.status}
        some_go_on = not all(engine.failure for engine in self.engines)
        statuses = {
            each.names[0]: "failed" if each.engine.failure and some_go_on else each.engine.status
            for each in self.services
        }
        distinct = set(statuses.values())
        return {"status": distinct.pop() if len(distinct) == 1 else "degraded", "models": statuses}


def check_distinct(names_by_model: Sequence[Sequence[str]]) -> None:
    counts = Counter(name for names in names_by_model for name in set(names))
    if repeated := [name for name, count in counts.items() if count > 1]:
        raise StartupError(f"Two models have the name {repeated[0]}. Give each its own --served-model-name.")
