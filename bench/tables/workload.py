"""The sizes of the click model, and what speed.py tells its workers to measure."""

import json
from dataclasses import asdict, dataclass

HOSTS, TABLES, WIDTH, BATCH = 4, 12, 32, 2048
ZIPF_EXPONENT = 1.0


@dataclass(frozen=True)
class Case:
    bag: int  # the ids of a sample in each table
    mbits: int | None
    untimed: int  # steps before the first turn
    turns: int  # each gives a figure
    steps: int  # in a turn

    @property
    def name(self) -> str:
        ids = "one-hot" if self.bag == 1 else f"bags of {self.bag}"
        return f"{ids}, {f'{self.mbits} Mbit/s' if self.mbits else 'unshaped'}"


@dataclass(frozen=True)
class Plan:
    host_prefix: str
    rows: int  # of each table
    cases: list[Case]  # which one model trains through, in this order

    def text(self) -> str:
        return json.dumps(asdict(self))

    @staticmethod
    def parse(text: str) -> "Plan":
        fields = json.loads(text)
        return Plan(**fields | {"cases": [Case(**case) for case in fields["cases"]]})
