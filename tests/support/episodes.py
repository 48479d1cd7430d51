"""Sessions with the router's real admission and history. The test takes the engine's place."""

import itertools
import re
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

from deployments.config import load
from deployments.detokenizer import Detokenizer
from deployments.protocol import TextRules
from deployments.router.admission.admission import Admission
from deployments.router.sessions.history import History
from deployments.router.sessions.nodes import ENTRY_JSON
from deployments.settings import resolve
from rollgraph import Rollout, Span
from rollgraph.protocol.options import Options
from rollgraph.protocol.wire import GenerateRequest, PromptRequest
from tests.support import models, sentencepiece
from weights.model.info import ModelInfo

# The tokens that end a turn in each family: the first ends an answer, and the last a call.
ENDS = {
    "deepseekv3_v5": ["<\uff5cend\u2581of\u2581sentence\uff5c>"],
    "deepseekv3_v3": ["<\uff5cend\u2581of\u2581sentence\uff5c>"],
    "gemma3": ["<end_of_turn>"],
    "gemma4": ["<turn|>", "<|tool_response>"],
    "glm4moe": ["<|user|>", "<|observation|>"],
    "gptoss": ["<|return|>", "<|call|>"],
    "lfm2_2_5": ["<|im_end|>"],
    "llama3_1": ["<|eot_id|>", "<|eom_id|>"],
    "mistral_medium_3_5": ["</s>"],
    "olmo3_instruct": ["<|im_end|>"],
    "phi3": ["<|end|>"],
    "qwen2_5": ["<|im_end|>"],
    "qwen3": ["<|im_end|>"],
    "qwen3_5_think": ["<|im_end|>"],
}
_MARKER = r"<\|[\w\"]+\|?>|<\w+\|>|<\uff5c[^>]+>"


class Model:
    """A template, with a tokenizer that has its markers as special tokens."""

    def __init__(self, folder, name, kind="bytes", ends=None, **config):
        template, ends = models.chat_template(name), ends or ENDS[name]
        tokenizer = models.byte_tokenizer() if kind == "bytes" else sentencepiece.llama()
        markers = sorted({*re.findall(_MARKER, template), *ends, "<s>", "</s>"})
        tokenizer.add_tokens(markers, special_tokens=True)
        tokenizer.bos_token, tokenizer.eos_token, tokenizer.chat_template = "<s>", "</s>", template
        tokenizer.save_pretrained(folder)
        self.tokenizer, self.ends = tokenizer, tokenizer.convert_tokens_to_ids(ends)
        info = ModelInfo(
            name="m",
            source=str(folder),
            revision=None,
            fingerprint="",
            family="llama",
            quantized=False,
            vocab_size=len(tokenizer),
            layers=1,
            width=1,
            max_model_len=1 << 17,
            end_token_ids=frozenset(self.ends),
            tokenizer_json=tokenizer.backend_tokenizer.to_str(),
        )
        [settings] = resolve(load({"model": "m", **config}), Path.cwd(), cluster_has_gpus=False)
        self.admission = Admission(info, settings, {})
        self.prompts = self.admission.prompts
        self.vocabulary = self.prompts.vocabulary

    def ids(self, text, end=0):
        """Of a reply that says `text`, and stops with the end token of this number."""
        return self.vocabulary.encode_piece(text) + ([] if end is None else [self.ends[end]])


class Episode:
    """One session. Each of its entries goes through the stored form."""

    def __init__(self, model, **options):
        self.model, self.history, self._options = model, History(), options
        self._logprobs, self._entries = itertools.count(1), []

    def turn(self, prompt, sampled, **options):
        """The model says `sampled`, which is ids, or a text and then the end of its turn."""
        model = self.model
        options = Options(session="s", **self._options | options)
        message = GenerateRequest("", [PromptRequest(0, prompt, options)], independent=True)
        requests, refusals = model.admission.generation(
            message, SimpleNamespace(stream=False), {"s": self.history}
        )
        if refusals:
            raise refusals[0]
        spec = requests[0].spec
        rollout = self._rollout(spec, model.ids(sampled) if isinstance(sampled, str) else sampled)
        rollout = replace(rollout, turn=spec.turn.turn(0, rollout))
        if entry := spec.turn.entry([rollout], None, model.vocabulary):
            self.history.add(entry)
            self._entries.append(ENTRY_JSON.dump_json(entry))
        new_text = spec.turn.place.new_text
        return SimpleNamespace(**vars(rollout), prompt=spec.prompt, new_text=new_text)

    def restart(self):
        """As a new router would read it."""
        self.history = History()
        for entry in self._entries:
            self.history.add(ENTRY_JSON.validate_json(entry))

    def trajectories(self):
        return self.history.trajectories()

    def _rollout(self, spec, ids):
        rules = TextRules([], spec.options.skip_special_tokens)
        text = Detokenizer(self.model.vocabulary.tokenizer, spec.prompt, rules)
        stop = ids[-1] if ids[-1] in self.model.ends else None
        for token_id in ids if stop is None else ids[:-1]:
            text.add(token_id)
        return Rollout(
            token_ids=ids,
            logprobs=[-1 / next(self._logprobs) for _ in ids],
            text="".join(text.take()),
            finish_reason="length" if stop is None else "stop",
            stop_reason=stop,
            weight_versions=[Span(0, 0, len(ids), "replica")],
        )
