"""A client's route has the types of the method that it names. mypy cannot see across the two."""

import inspect
import typing

import pytest

from deployments.router.deployment import Router
from rollgraph.protocol import wire
from weights.actor import WeightsActor

DEPLOYMENTS = {wire.ROUTER: Router, wire.WEIGHTS: WeightsActor}


@pytest.mark.parametrize("route", wire.ROUTES.values(), ids=wire.ROUTES)
def test_a_route_has_the_types_of_its_method(route):
    method = getattr(DEPLOYMENTS[route.deployment], route.method)
    request, reply = typing.get_type_hints(method).values()
    assert inspect.iscoroutinefunction(method) == (route not in wire.STREAMS)
    if route in wire.STREAMS:
        reply = typing.get_args(reply)[0]
    assert (request, reply) == (route.request, route.reply)
