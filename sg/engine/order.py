"""The record of which stages took which batch when they ran freely."""

from collections.abc import Sequence

from sg.errors import UsageError


class Order:
    """`taken` has a word for each step, with a 1 for each stage that worked and a 0 for each busy one."""

    def __init__(self, stages: int, free_running: bool | Sequence[str]) -> None:
        self.stages = stages
        self.replayed = None if isinstance(free_running, bool) else list(free_running)
        self.free = free_running is not False
        self.taken: list[str] = []
        for step, word in enumerate(self.replayed or ()):
            if len(word) != stages or set(word) - {"0", "1"} or (step == 0 and "0" in word):
                raise UsageError(f"Step {step + 1} of the order, '{word}', is not one for {stages} stages.")

    @property
    def decides(self) -> bool:
        """Whether timing decides the order, rather than a record."""
        return self.free and self.replayed is None

    def admit(self, step: int, able: Sequence[bool] | None) -> None:
        if self.replayed is not None:
            if step >= len(self.replayed):
                raise UsageError(f"The recorded order ends after {len(self.replayed)} steps.")
            self.taken.append(self.replayed[step])
        elif self.free:
            # Everyone takes the first batch, so that each has something to replay.
            self.taken.append("".join("01"[each] for each in able) if able and step else "1" * self.stages)

    def active(self, batch: int) -> tuple[bool, ...] | None:
        return tuple(letter == "1" for letter in self.taken[batch]) if self.free else None
