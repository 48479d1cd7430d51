"""How each family of models sets its reasoning apart."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Thought:
    """The markers around reasoning."""

    opening: str
    closing: str
    in_prompt: bool = True  # whether a template may open or close a thought for the model
    after: str = ""  # what the model writes between a thought and whatever comes next
    answer: str = ""  # what it writes before an answer that is not a call
    frames: str | None = None  # a pattern for the markers in an answer that are not its text


THINK = Thought("<think>", "</think>")

THOUGHTS = {
    "gpt_oss": Thought(
        "<|channel|>analysis<|message|>",
        "<|end|>",
        in_prompt=False,
        after="<|start|>assistant",
        answer="<|channel|>final<|message|>",
        frames=r"<\|start\|>assistant|<\|end\|>|<\|return\|>"
        r"|<\|channel\|>(?:final|commentary)(?: ?<\|constrain\|> ?\w+| \w+)?<\|message\|>",
    ),
    "gemma4": Thought("<|channel>thought\n", "<channel|>"),
    "mistral": Thought("[THINK]", "[/THINK]", in_prompt=False),
    "think": THINK,
}


def name_in(template: str) -> str | None:
    """The kind of thought that a chat template writes, if it writes any."""
    return next((name for name, own in THOUGHTS.items() if own.opening.strip() in template), None)
