"""The HTTP side of these routes."""

import quart
from quart import Response
from quart_trio import QuartTrio

from ringmill.web.pooling.service import ROUTES
from ringmill.web.responding import run_and_respond
from ringmill.web.router import Router


def add_pooling_routes(app: QuartTrio, router: Router) -> None:
    async def pool() -> Response:
        task, answer = ROUTES[str(quart.request.url_rule)]
        service, data = await router.take_request(task)
        return await run_and_respond(service.engine, await answer(service.served, data))

    for path in ROUTES:
        app.add_url_rule(path, view_func=pool, methods=["POST"])
