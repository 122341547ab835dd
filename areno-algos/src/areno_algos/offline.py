"""Length limits of the offline algorithms, which train on given replies."""

from itertools import groupby

from pydantic import Field

from areno.plugin import EvalRewardConfig, SkipRow, TrainSequence


class OfflineConfig(EvalRewardConfig):
    max_prompt_tokens: int | None = Field(None, ge=1)
    """Longer prompts are skipped and counted."""
    max_new_tokens: int | None = Field(None, ge=1)
    """The longest response."""

    def within_limits(self, rows: list[TrainSequence]) -> list[TrainSequence]:
        """Returns `rows`, or skips them. A prompt is whatever precedes the first trained token."""
        if not (self.max_prompt_tokens or self.max_new_tokens):
            return rows
        trained = [row.trained_indices() for row in rows]
        if self.max_prompt_tokens and trained[0][0] > self.max_prompt_tokens:
            raise SkipRow(
                f"the prompt has over {self.max_prompt_tokens} tokens (--max-prompt-tokens)."
            )
        replies = (groupby(index - n for n, index in enumerate(each)) for each in trained)
        longest = max(len([*reply]) for each in replies for _, reply in each)
        if self.max_new_tokens and longest > self.max_new_tokens:
            raise SkipRow(f"a reply has over {self.max_new_tokens} tokens (--max-new-tokens).")
        return rows
