"""The inside of tinygrad's transformer, which it does not promise to keep."""

from typing import Any

import numpy as np
from tinygrad import Tensor, UOp
from tinygrad.llm.gguf import gguf_load
from tinygrad.llm.model import Transformer
from tinygrad.nn.state import get_state_dict
from transformers.integrations.gguf import read_gguf_metadata

from rollgraph.protocol.tensors import Array


class Blocks:
    """Owns the transformer, and runs it block by block: its own `generate` gives no logits."""

    def __init__(self, file: Any, context: int, dequantize: bool) -> None:
        self._model: Any = Transformer.from_gguf(file, context, dequantize)[0]
        # The file's tensors that the model has no place for. tinygrad drops them without a word.
        self.unused = set(read_gguf_metadata(str(file))[1]) - get_state_dict(self._model).keys()
        if "rope_freqs.weight" in self.unused:
            self._scale_rotation(gguf_load(file)[1]["rope_freqs.weight"].numpy(), context)
            self.unused.remove("rope_freqs.weight")

    def hidden_states(self, tokens: Tensor, start: UOp) -> Tensor:
        x: Tensor = self._model.token_embd(tokens).float()
        for block in self._model.blk:
            x = block(x, start)
        # A jitted pass that ended with a block would return its first result for ever.
        normed: Tensor = self._model.output_norm(x).realize()
        return normed

    def logits(self, hidden: Tensor) -> Any:
        return self._model.output(hidden).realize()

    def _scale_rotation(self, divisors: Array, context: int) -> None:
        """tinygrad passes over Llama 3's divisors, which makes its logprobs wrong."""
        config = self._model.blk[0].config
        exponents = np.arange(0, config.rope_dim, 2) / config.rope_dim
        angles = np.outer(np.arange(context), config.rope_theta**-exponents / divisors)
        table = Tensor(np.hstack([np.cos(angles), np.sin(angles)]).astype(np.float32)).realize()
        for block in self._model.blk:
            block._init_state(Tensor.empty(1, 1, 1))
            block.freqs_cis = table
