"""`rollgraph worker`, through its standard input and output."""

import json
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from tests.support.engines import ALL, LIBRARIES, each, need

BAD_LINES = {
    b"{": "invalid JSON: ",
    b"\xff\xfe\xfd": "invalid JSON: ",
    b"[" * 100_000: "invalid JSON: ",
    b"7": "missing 'prompt' field",
    b"null": "missing 'prompt' field",
    b"{}": "missing 'prompt' field",
    b'{"prompt": 3}': "generation failed: prompt must be a string",
    b'{"prompt": "\\ud800"}': "generation failed: ",
    b'{"prompt": "a", "temperature": NaN}': "generation failed: temperature",
    b'{"prompt": "a", "max_token": 3}': "generation failed: max_token",
    json.dumps({"prompt": "a " * 3000}).encode(): "generation failed: the prompt has",
}


def run(folder, lines, *arguments):
    (folder / "weights.py").write_text("raise SystemExit('the wrong weights')\n")
    command = [Path(sys.executable).with_name("rollgraph"), "worker", *arguments]
    done = subprocess.run(command, input=b"\n".join(lines), cwd=folder, capture_output=True)
    return done.returncode, [json.loads(line) for line in done.stdout.splitlines()]


@pytest.mark.parametrize("backend", each(*ALL))
def test_every_line_gets_its_answer_in_order(tiny, tmp_path, backend):
    need(*LIBRARIES[backend])
    good = [{"prompt": "Hi", "max_tokens": 4, "temperature": t} for t in (0, 1.5, 1.5)]
    lines = [*BAD_LINES, b"", b" \r", *(json.dumps(request).encode() for request in good)]
    options = "--model", tiny.source, "--backend", backend, "--dtype", "float32"
    code, [ready, *errors, greedy, hot, hot_again] = run(tmp_path, lines, *options)
    assert (code, ready["status"], type(ready["pid"])) == (0, "ready", int)
    for reply, start in zip(errors, BAD_LINES.values(), strict=True):
        assert reply["error"].startswith(start)
    turn = [{"role": "user", "content": "Hi"}]
    prompt = tiny.tokenizer.apply_chat_template(turn, add_generation_prompt=True)["input_ids"]
    expected = tiny.base.generate(torch.tensor([prompt]), max_new_tokens=4, do_sample=False)
    assert greedy == {"response": tiny.tokenizer.decode(expected[0, len(prompt) :])}
    assert len({reply["response"] for reply in (greedy, hot, hot_again)}) == 3


@pytest.mark.extended
def test_a_model_that_does_not_load(tmp_path):
    code, [reply] = run(tmp_path, [], "--model", str(tmp_path / "nothing"))
    assert (code, reply["error"].startswith("model load failed: ")) == (1, True)
