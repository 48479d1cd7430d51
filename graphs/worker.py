"""`rollgraph worker`: one engine behind swactor's JSON lines, with no Ray cluster."""

import itertools
import json
import os
import secrets
import sys
from dataclasses import replace
from pathlib import Path
from typing import Any

from deployments.backends import BACKENDS, best_for_this_node
from deployments.backends.base import Backend, EngineSpec, Generation, Sample, SamplingParams
from deployments.config import load
from deployments.protocol import Assignment, TextRules
from deployments.replica.outputs import OutputProcessor
from deployments.router.admission.prompt_tokenizer import PromptTokenizer
from rollgraph.errors import InvalidRequest, RollgraphError
from rollgraph.protocol.options import DEFAULT_POLICY, Options, parse
from weights.adapter import VersionKey

DEFAULTS = {"max_tokens": 64, "temperature": 0.7}
OPTIONS = (*DEFAULTS, "top_p", "top_k", "seed", "stop")
GGUF_CONTEXT = 4096
END_TOKENS = ("<|end_of_text|>", "<|eot_id|>", "</s>", "<|endoftext|>")  # besides the model's


class Worker:
    def __init__(self, name: str, backend: str, dtype: str, context: int) -> None:
        import torch

        from weights.model.describe import describe

        config = load({"model": name, "dtype": dtype, "pools": [{"backend": backend}]})
        backend = config.backend_of(config.pools[0]).backend
        source = os.path.abspath(name) if Path(name).exists() else name
        self._model = model = describe(name, source, None, context or None)
        if model.gguf and not context:  # tinygrad sets a whole context's cache aside
            self._model = model = replace(
                model, max_model_len=min(model.max_model_len, GGUF_CONTEXT)
            )
        self._prompts = PromptTokenizer(model, None, {})
        self._tokenizer = self._prompts.vocabulary.tokenizer
        ends = {self._tokenizer.token_to_id(token) for token in END_TOKENS} | model.end_token_ids
        self._ends = frozenset(end for end in ends if end is not None and end < model.vocab_size)
        gpus = int(torch.cuda.device_count() > 0)
        if backend == "auto":
            backend = best_for_this_node(gpus, config.dtype)
        cpus = torch.get_num_threads()
        spec = EngineSpec(model, config.dtype, "processed", 1, cpus, gpus, may_shorten=not context)
        self._options = BACKENDS[backend]()
        self._engine: Backend | None = self._options.engine()(spec)
        # An engine that replaces this one must have the same context.
        self._model = replace(model, max_model_len=self._engine.max_model_len)
        self._spec = replace(spec, model=self._model, may_shorten=False)
        self._ids = itertools.count()

    def answer(self, line: bytes) -> dict[str, Any]:
        try:
            request = json.loads(line)
        except (ValueError, RecursionError) as error:
            return {"error": f"invalid JSON: {error}"}
        if not isinstance(request, dict) or request.get("prompt") is None:
            return {"error": "missing 'prompt' field"}
        try:
            return {"response": self._run(self._work(request))}
        except Exception as error:
            cause = str(error) if isinstance(error, RollgraphError) else repr(error)
            return {"error": f"generation failed: {cause}"}

    def close(self) -> None:
        engine, self._engine = self._engine, None
        if engine:
            engine.close()

    def _work(self, request: dict[str, Any]) -> Assignment:
        given = {key: value for key, value in request.items() if value is not None}
        text = given.pop("prompt")
        if not isinstance(text, str):
            raise InvalidRequest("prompt must be a string")
        if unknown := given.keys() - OPTIONS:
            raise InvalidRequest(f"{min(unknown)}: only {', '.join(OPTIONS)} apply here")
        options, most = parse(Options, DEFAULTS | given), self._model.max_model_len
        turn = [{"role": "user", "content": text}] if self._prompts.template else text
        prompt = self._prompts.encode(turn, options, must_fit=True)
        if not 0 < len(prompt) < most:
            raise InvalidRequest(f"the prompt has {len(prompt)} tokens, not 1 to {most - 1}")
        sampling = SamplingParams(
            max_tokens=min(options.max_tokens or most, most - len(prompt)),
            end_token_ids=self._ends,
            temperature=options.temperature,
            top_k=options.top_k if 0 < options.top_k < self._model.vocab_size else 0,
            top_p=options.top_p,
            seeded=options.seed is not None,
        )
        self._options.capabilities("processed", self._spec.gpus).check_sampling(sampling)
        seed = secrets.randbits(64) if options.seed is None else options.seed % 2**64
        samples = [Sample(next(self._ids), seed)]
        task = Generation(VersionKey(DEFAULT_POLICY, 0), prompt, sampling, samples)
        return Assignment(task, TextRules(options.stop))

    def _run(self, work: Assignment) -> str:
        engine = self._engine = self._engine or self._options.engine()(self._spec)
        outputs = OutputProcessor(self._tokenizer)
        outputs.open(work)
        try:
            engine.add(work.task)
            while outputs:
                if ended := outputs.record(engine.step()):
                    engine.abort(ended)
        except Exception:
            self.close()  # it is dead, and the next request gets a new one
            raise
        [progress] = outputs.take()
        if error := progress.fault or progress.delta.error:
            raise RollgraphError(error)
        return progress.delta.text


def main() -> None:
    replies = os.fdopen(os.dup(1), "w", buffering=1)
    os.dup2(2, 1)  # whatever a library prints is log
    try:
        worker = Worker(sys.argv[1], sys.argv[2], sys.argv[3], int(sys.argv[4]))
    except Exception as error:
        print(json.dumps({"error": f"model load failed: {error}"}), file=replies)
        sys.exit(1)
    try:
        print(json.dumps({"status": "ready", "pid": os.getpid()}), file=replies)
        for line in sys.stdin.buffer:
            if line.strip():
                print(json.dumps(worker.answer(line)), file=replies)
    finally:
        worker.close()


if __name__ == "__main__":
    main()
