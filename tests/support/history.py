"""Short ways to ask a graph about its record."""


def ask(graph, route, request=None):
    return graph.client._run(graph.client._async._call(route, request))


def events(client, kind):
    return [event for event in client.history().events if event.kind == kind]


def figures(client, policy):
    """By the number of the version."""
    return {one.version: one for one in client.history().versions if one.policy == policy}
