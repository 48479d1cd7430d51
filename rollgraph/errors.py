"""The errors that a caller can meet. Each survives pickling and HTTP alike."""

from typing import Self


class RollgraphError(Exception):
    """Base of the family. `param` names the argument at fault, when there is one."""

    def __init__(self, message: str, param: str | None = None) -> None:
        super().__init__(message)
        self.param = param

    @classmethod
    def code(cls) -> str:
        """What stands for this class in an HTTP reply."""
        return cls.__name__


class InvalidRequest(RollgraphError):
    """A prompt or an option cannot be honoured."""


class PromptTooLong(InvalidRequest):
    """A prompt leaves no room for a reply in the model's context."""

    @classmethod
    def code(cls) -> str:
        return "context_length_exceeded"  # OpenAI's, on which agents shorten their history

    @classmethod
    def of(cls, tokens: int | str, max_model_len: int, param: str) -> Self:
        """Agents also look for the words of Anthropic's message, or of OpenAI's and vLLM's."""
        return cls(
            f"the prompt is too long: {tokens} tokens. This model's maximum context length is "
            f"{max_model_len} tokens (max_model_len), and that includes the reply",
            param,
        )


class InvalidAdapter(RollgraphError):
    """An adapter cannot be served exactly as peft would serve it."""


class UnknownVersion(RollgraphError):
    """A model, policy or version does not exist, or cannot be served any more."""


class UnknownSession(RollgraphError):
    """A session never began, or was closed, or has expired or been lost."""


class VersionConflict(RollgraphError):
    """The latest version is not the one that `expect_latest` named."""


class Overloaded(RollgraphError):
    """The queue is full. Try again later."""


class Unavailable(RollgraphError):
    """The graph cannot be reached, or cannot do the work at present."""


class Unauthorized(RollgraphError):
    """The server wants another API key, or does not take requests from this origin."""
