"""A preview of the run that some settings describe. It loads no weights and writes nothing."""

from collections.abc import Callable, Mapping
from typing import Any

from areno.base.config import ArenoConfig
from areno.base.errors import ArenoError
from areno.checkpoint.build import build_skeleton
from areno.checkpoint.source import STAMP_FILE, Source, read_json
from areno.lora.adopt import find_model
from areno.run.defaults import choose_for_model, choose_length
from areno.run.recipe import choose_algorithm, installed_algorithms
from areno.run.splits import checked_splits
from areno.run.suited_algorithm import some_rows, suited_algorithm
from areno.trainer.memory_advice import UNLIMITED
from areno.trainer.memory_plan import bytes_for_a_rank
from areno.trainer.roles import plan_worker


class RunPreview:
    def __init__(self, given: Mapping[str, Any], algo: str | None = None) -> None:
        """Reads some of the rows, and chooses the algorithm that suits them unless it is named."""
        self.rows = rows = [*some_rows(given)]
        name, self.reason = (algo, "") if algo else suited_algorithm(installed_algorithms(), given)
        if not (algo or self.reason or any("prompt" in row for row in rows)):
            raise ArenoError(
                "No prompt, chat or text was found among the columns "
                f"{', '.join(map(repr, rows[0]))}. Name them with --prompt-key, and "
                "--response-key or --answer-key."
            )
        self.settings = {"algo": name, **given}
        self.algorithm = choose_algorithm(None, self.settings)
        hub = self.algorithm.config.model_hub
        base, self.adapter = find_model(given["ckpt"], hub)
        self.source = Source(base, hub)
        if self.adapter:
            self.source.quantize = read_json(self.adapter / STAMP_FILE).get("quantize")
        self._parameters = sum(each.numel() for each in build_skeleton(self.source).parameters())

    def memory(self, lora_rank: int | None, quantize: str | None) -> tuple[int, int]:
        """Returns the fewest bytes that training on one rank needs, and the bytes that are free."""
        lora = {"rank": lora_rank} if lora_rank else None
        config = ArenoConfig(runtime={"quantize": quantize}, lora=lora)
        needed = plan_worker(self.source, config, UNLIMITED).least_bytes()
        if self.algorithm.roles() and not lora:  # the reference is a second copy of the weights
            needed += 4 * self._parameters
        return needed, bytes_for_a_rank(config)

    def chosen(self, more: Mapping[str, Any], notice: Callable[[str], None]) -> dict[str, Any]:
        """Checks every row, and returns what the run would choose, given `more` settings."""
        algorithm = choose_algorithm(None, {**self.settings, **more})
        splits, sound = checked_splits(algorithm, lambda: self.source), []
        for name, scan, indices in splits:
            if bad := [*scan.faults_among(indices).values()]:
                notice(f"The run will skip {len(bad)} of the rows of {name}, such as {bad[0]}")
            sound.append(len(indices) - len(bad))
        choose_for_model(algorithm, self.source, len(splits[0].indices))
        choose_length(algorithm, sound[0], held_out=0, row_sequences=1)
        return dict(algorithm.config.chosen)
