"""Errors in the form that OpenAI's clients read."""

from typing import Any

_TYPES = {401: "authentication_error", 429: "rate_limit_error"}


class ApiError(Exception):
    def __init__(
        self,
        message: str,
        param: str | None = None,
        code: str | None = None,
        status: int = 400,
        retry_after_s: int = 1,
    ) -> None:
        super().__init__(message)
        self.param, self.code, self.status = param, code, status
        self.headers = {"Retry-After": str(retry_after_s)} if status in (429, 503) else {}

    def body(self) -> dict[str, Any]:
        usual = "server_error" if self.status >= 500 else "invalid_request_error"
        kind = _TYPES.get(self.status, usual)
        return {
            "error": {"message": str(self), "type": kind, "param": self.param, "code": self.code}
        }


class PromptTooLong(ApiError):
    def __init__(
        self, tokens: int, context: int, param: str, is_exact: bool = True, advice: str = ""
    ) -> None:
        size = f"{tokens} tokens" if is_exact else f"at least {tokens} tokens"
        super().__init__(  # LiteLLM and LangChain each know this error by a phrase in it
            f"This model's maximum context length is {context} tokens, and the prompt alone has "
            f"{size}. The prompt is too long: shorten it.{advice}",
            param,
            "context_length_exceeded",
        )
        self.tokens, self.context = tokens, context
