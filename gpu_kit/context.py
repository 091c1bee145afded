"""What a part is told: the device and the sizes to use. It runs in an empty folder of its own."""

import json
import traceback
from collections.abc import Iterable, Iterator
from dataclasses import asdict, dataclass
from pathlib import Path

from gpu_kit.programs import ProgramError
from gpu_kit.rows import FAILED, Row

GPU = "GPU"
SIMULATION = "simulation"
CPU = "CPU"


@dataclass(frozen=True)
class Context:
    # The user's choices. None: the default for the device.
    networks: list[str]
    images: str | None
    chosen_dtype: str | None
    chosen_batch: int | None
    chosen_steps: int | None
    servers: int
    repeats: int
    rehearse: bool
    # What the setup found.
    device: str = CPU
    has_bfloat16: bool = False
    package_problem: str = ""  # why `import paceline` fails

    @property
    def full_size(self) -> bool:
        return self.device == GPU

    @property
    def batch(self) -> int:
        return self.chosen_batch or (256 if self.full_size else 4)

    @property
    def side(self) -> int:
        """Of the square images."""
        return 224 if self.full_size else 64

    @property
    def dtype(self) -> str:
        if self.device == CPU:
            return "float32"
        return self.chosen_dtype or ("bfloat16" if self.has_bfloat16 else "float16")

    @property
    def device_flags(self) -> list[str]:
        return ["--cpu-devices", "1"] if self.device == CPU else ["--gpus", "0"]

    @property
    def torch_device(self) -> str:
        return "cuda" if self.device == GPU else "cpu"

    def save(self, path: Path) -> None:
        path.write_text(json.dumps(asdict(self)))

    @staticmethod
    def load(path: Path) -> "Context":
        return Context(**json.loads(path.read_text()))


def attempt(name: str, rows: Iterable[Row]) -> Iterator[Row]:
    """The rows of a generator. An exception becomes a failed row, so that the part goes on."""
    try:
        yield from rows
    except ProgramError as error:
        yield Row(name, FAILED, str(error))
    except Exception as error:
        traceback.print_exc()
        yield Row(name, FAILED, f"{type(error).__name__}: {error}")
