"""Holds the options of all suites."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Options:
    model: str | None = None
    dtype: str = "float32"
    rounds: int = 5
    clients: int = 16
    size: int = 128
    steps: int = 20
    tokens: int = 128
    prompts: int = 10_000
    device: str = "cpu"
    settings: tuple[str, ...] = ()
    parts: tuple[str, ...] = ()
    small: bool = False
    plot: str | None = None
    peer: str | None = None  # another installation's `omni`
    skip: tuple[str, ...] = ()  # the peers to leave out

    @property
    def exact(self) -> bool:
        """Tells whether our outputs and a peer's must agree. Otherwise their difference is only reported."""
        return self.dtype == "float32" and not any("quantization" in setting for setting in self.settings)
