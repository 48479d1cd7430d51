"""A graph in memory that API keys guard."""

import contextlib
import os
from unittest import mock

from tests.support import memory

KEYS = {"ROLLGRAPH_API_KEY": "reader", "ROLLGRAPH_ADMIN_KEY": "writer"}


READER, WRITER = ({"authorization": f"Bearer {key}"} for key in KEYS.values())
SAMPLING = {
    "/v1/completions": {"prompt": "a"},
    "/v1/chat/completions": {"messages": [{"role": "user", "content": "a"}], "max_tokens": 4},
    "/v1/responses": {"input": "a", "max_output_tokens": 4},
    "/v1/messages": {"messages": [{"role": "user", "content": "a"}], "max_tokens": 4},
    "/inference/v1/generate": {"token_ids": list(range(60))},
    "/generate": {"prompt": "a"},
}


READING = {*SAMPLING, "/internal/rollout", "/tokenize", "/detokenize", "/v1/messages/count_tokens"}


@contextlib.contextmanager
def guarded_graph(model, folder):
    config = {
        "chat_template": "{% for m in messages %}{{ m.content }}{{ m.tool_calls }}{% endfor %}:",
        "max_model_len": 64,
        "max_n": 4,
        "adapter_roots": [str(folder)],
    }
    with contextlib.ExitStack() as stack:
        with mock.patch.dict(os.environ, KEYS):
            graph = stack.enter_context(memory.deploy(model=model.source, **config))
        graph.wait_for_replicas(1)
        yield graph
