"""The decoders' definitions, written plainly on transformers, with none of our code."""

import contextlib
import itertools
import math

import torch

from tests.support.models import EOS, TOLERANCE, distribution, gap, logprobs


@torch.no_grad()
def following(model, tokens):
    return model(torch.tensor([tokens]), logits_to_keep=1).logits[0, -1].double()


def assert_true(model, prompt, rollout, temperature=1.0):
    true = logprobs(model, prompt, rollout.token_ids, temperature)
    expected = [0 if forced else value for value, forced in zip(true, rollout.forced, strict=True)]
    assert gap(rollout.logprobs, expected) < TOLERANCE


def cot(model, tokenizer, prompt, k, max_tokens):
    totals, paths = {}, {}
    for first in following(model, prompt).topk(k).indices.tolist():
        path, margins = [first], []
        while len(path) < max_tokens and path[-1] != EOS:
            top = following(model, prompt + path).softmax(-1).topk(2)
            margins.append(float(top.values[0] - top.values[1]))
            path.append(int(top.indices[0]))
        text = tokenizer.decode(path, skip_special_tokens=True)
        totals[text] = totals.get(text, 0) + sum(margins) / max(1, len(margins))
        paths.setdefault(text, path)
    best = max(totals, key=totals.get)
    return paths[best], totals[best]


def think(model, tokenizer, prompt, *, max_tokens, steer=None, **options):
    """Greedy, with one switch phrase. `steer` takes the history, and gives a context to run in."""

    def encode(text):
        return tokenizer.encode(text, add_special_tokens=False)

    [phrase] = map(encode, options["thought_switch_tokens"])
    closing = encode(options.get("end_think_token", "</think>"))
    opening = encode("<think>\n" + options.get("prefill", ""))
    output, thoughts, thinking = [(token, True) for token in opening], 0, True
    while len(output) < max_tokens:
        tokens = [token for token, _ in output]
        length = len(output) - len(opening)
        full = length >= options["max_thinking_tokens"] or thoughts >= options.get(
            "max_thoughts", 64
        )
        if thinking and full:
            output, thinking = output + [(token, True) for token in closing], False
            continue
        with steer(prompt + tokens) if steer else contextlib.nullcontext():
            row = following(model, prompt + tokens)
        token = int(distribution(row, [], [], logit_bias=options.get("logit_bias", {})).argmax())
        closes = [*tokens, token][-len(closing) :] == closing
        if not thinking:
            output.append((token, False))
            if token == EOS:
                break
        elif token == EOS and length >= options["min_thinking_tokens"]:
            output, thinking = output + [(token, True) for token in closing], False
        elif token == EOS or (
            closes and length + 1 - len(closing) < options["min_thinking_tokens"]
        ):
            output = output[: len(output) + 1 - len(closing)] if closes else output
            output, thoughts = output + [(token, True) for token in phrase], thoughts + 1
        else:
            output.append((token, False))
            thinking, thoughts = not closes, thoughts + ([*tokens, token][-len(phrase) :] == phrase)
    return tuple(map(list, zip(*output[:max_tokens], strict=True)))


def matching_row(contexts, tokenizer, history):
    keys = []
    for row, context in enumerate(contexts):
        tokens = tokenizer.encode(context, add_special_tokens=False)[-256:]
        keys += [(row, tokens), *((row, tokens[-n:]) for n in (4, 8, 12) if len(tokens) >= n)]
    keys.sort(key=lambda pair: -len(pair[1]))

    def likeness(a, b):
        pairs = list(zip(a[::-1], b[::-1], strict=False))
        return sum(x == y for x, y in pairs) / len(pairs), len(pairs)

    for row, key in keys:
        size = len(key) if len(key) <= len(history) else min(max(4, len(key) // 2), len(history))
        if size >= 4 and key[-size:] == history[-size:]:
            return row
    for row, key in keys:
        if len(key) >= 8 and likeness(key, history)[0] >= 0.7:
            return row
    text, endings = tokenizer.decode(history)[-100:], [context[-100:] for context in contexts]
    if text in endings:
        return endings.index(text)
    shares = [share * (size >= 20) for share, size in (likeness(end, text) for end in endings)]
    return shares.index(max(shares)) if max(shares) >= 0.7 else None


@contextlib.contextmanager
def steered(block, vector, start):
    def add(_module, _inputs, output):
        output[0, start:] += vector

    with block.register_forward_hook(add):
        yield


def entropy_statistics(attention):
    """Of the last layer's [head, query, key]."""
    logs = attention.clamp_min(1e-10).log()
    rows = -(attention * logs).sum(-1) / math.log(2)
    values = rows, rows.var(1, correction=0), (attention - attention.mean(0)).abs(), logs.abs()
    return [float(value.mean()) for value in values]


def entropy_distribution(row, statistics, previous, clarifier, t=1.0, p=1.0, k=27, m=0.03):
    """The number of the rule that applies, and the logprobs of the token that it gives."""
    ha, va, g, i = statistics
    probs, bits = row.softmax(-1), row.log_softmax(-1) / math.log(2)
    h = -float((probs * bits).sum())
    v = float((probs * (bits + h) ** 2).sum())

    def sample(**changes):
        options = {"temperature": t, "top_p": p, "top_k": k, "min_p": m, **changes}
        return distribution(row, [], [], **options)

    def only(token):
        return torch.full_like(row, -math.inf).index_fill(0, torch.tensor(token), 0)

    if h < 0.1 and v < 0.1:
        return 1, only(int(row.argmax()))
    if h > 3 and v < 0.1:
        again = previous == clarifier
        return 2, sample(temperature=min(1.5, t * (1.3 + 0.2 * ha))) if again else only(clarifier)
    if h < 5 and v > 5:
        top_k = max(5, math.floor(k * (1 + 0.5 * (1 - g))))
        return 3, sample(temperature=min(1.5, t * (1.2 + 0.3 * i)), top_k=top_k)
    if h > 5 and v > 5:
        return 4, sample(temperature=max(2, t * (2 + 0.5 * va)), top_p=max(0.5, p - 0.2 * ha))
    one = sample(
        temperature=t * (1 + 0.3 * (h + v) + 0.2 * (ha + va) - 0.2 * g),
        top_p=sorted([0.1, p * (1 + 0.1 * va), 1])[1],
        top_k=sorted([1, round(k * (1 + 0.3 * i - 0.2 * g)), 100])[1],
        min_p=sorted([0.01, m * (1 - 0.5 * (h + v)), 0.5])[1],
    ).exp()
    best = torch.zeros_like(row)
    for token, n in itertools.product(one.nonzero()[:, 0].tolist(), range(1, 6)):
        worse = one[one < one[token]].sum()  # it is drawn n times, and the other draws are worse
        best[token] += math.comb(5, n) * one[token] ** n * worse ** (5 - n)
    return 5, best.log()


@torch.no_grad()
def entropy_steps(model, prompt, output, clarifier, **options):
    """`entropy_distribution` before each token of `output`. The model's attention must be eager."""
    result = model(torch.tensor([prompt + output]), output_attentions=True)
    for end in range(len(prompt), len(prompt) + len(output)):
        seen = result.attentions[-1][0, :, (0 if end == len(prompt) else end - 1) : end, :end]
        row, previous = result.logits[0, end - 1].double(), (prompt + output)[end - 1]
        yield entropy_distribution(
            row, entropy_statistics(seen.double()), previous, clarifier, **options
        )
