"""Checks that the files which this node would load are the graph's model."""

from dataclasses import replace

from tokenizers import Tokenizer

from weights.model.info import ModelInfo, SetupError


def local_model(graph: ModelInfo, own_copy: str | None) -> ModelInfo:
    """The model for this replica's engine: the pool's own copy, if it names one."""
    if own_copy is None and graph.revision:  # a hub commit is the same everywhere
        return graph
    from weights.model.describe import describe  # slow, and not always needed

    source, revision = own_copy or graph.source, None
    if graph.gguf and not own_copy:
        source, revision, _ = graph.gguf
    found = describe(source, source, revision, graph.max_model_len, graph.trust_remote_code)
    if own_copy is None and found.fingerprint != graph.fingerprint:
        raise SetupError(f"the weights in {source} are not those that the graph started with")
    if (found.vocab_size, _vocabulary(found)) != (graph.vocab_size, _vocabulary(graph)):
        raise SetupError(f"{source} has a different tokenizer from {graph.name}")
    return replace(found, end_token_ids=graph.end_token_ids, image_options=graph.image_options)


def _vocabulary(model: ModelInfo) -> dict[str, int]:
    return dict(Tokenizer.from_str(model.tokenizer_json).get_vocab())
