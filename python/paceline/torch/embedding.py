"""Embedding modules whose rows live only on the servers."""

import operator
from collections.abc import Mapping, Sequence
from typing import Any, Literal, NoReturn, TypeVar

import torch

from paceline.kvstore import FirstRows, UsageError
from paceline.torch._backward import untraced
from paceline.torch._tables import contents, look_ups, outputs
from paceline.torch._tables._private import ModuleWithOwnState
from paceline.torch._tables.rule import Rule, checked
from paceline.torch._tables.table import Spec, Table, is_dense_only
from paceline.torch._tables.watches import watch_pytorch

_Self = TypeVar("_Self", bound="_TableModule")
_NO_WEIGHT = (
    "a table has no `weight`, since its rows are on the servers.\n  Choose its first values with "
    "init= and init_scale=. Read them with state_dict(), set them with load_state_dict(), and "
    "freeze them with requires_grad_(False)."
)


class _TableModule(ModuleWithOwnState):
    def __init__(
        self,
        num_embeddings: int | None,
        embedding_dim: int,
        padding_idx: int | None = None,
        *,
        optimizer: Literal["sgd", "adagrad", "rowwise_adagrad", "sparse_adam"] = "rowwise_adagrad",
        init: Literal["normal", "uniform", "zeros"] = "normal",
        init_scale: float = 1.0,
        admit_after: int = 1,
        memory_limit: int | None = None,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
        **hyperparameters: Any,
    ) -> None:
        super().__init__()
        rule = Rule(optimizer, _without_pytorchs_options(hyperparameters))
        rows = None if num_embeddings is None else _count("num_embeddings", num_embeddings)
        if rows is not None and (admit_after != 1 or memory_limit is not None):
            raise UsageError(
                "admit_after and memory_limit are for a table that grows.\n"
                "  Pass None as num_embeddings, or leave them out."
            )
        if init not in ("normal", "uniform", "zeros"):
            raise UsageError(f'init must be "normal", "uniform" or "zeros", not {init!r}')
        seed = int(torch.empty((), dtype=torch.int64, device="cpu").random_())
        spec = Spec(
            rows,
            _count("embedding_dim", embedding_dim),
            _padding(padding_idx, rows),
            FirstRows(init, checked("init_scale", init_scale), seed),
            _count("admit_after", admit_after),
            0 if memory_limit is None else _count("memory_limit", memory_limit),
        )
        watch_pytorch()
        like = torch.empty((0, spec.width), device=device, dtype=dtype, requires_grad=True)
        self._table = Table(spec, rule, like)
        self.handle = self._table.handle

    @classmethod
    def from_pretrained(
        cls: type[_Self], embeddings: torch.Tensor, freeze: bool = True, **options: Any
    ) -> _Self:
        """A table of fixed size with these rows. `options` are those of the constructor."""
        if embeddings.dim() != 2:
            raise UsageError(f"embeddings must be a matrix, not of shape {tuple(embeddings.shape)}")
        options = {"device": embeddings.device, "dtype": embeddings.dtype, **options}
        module = cls(embeddings.shape[0], embeddings.shape[1], **options)
        module.load_state_dict({"weight": embeddings})
        return module.requires_grad_(not freeze)

    @property
    def num_embeddings(self) -> int | None:
        return self._table.spec.rows

    @property
    def embedding_dim(self) -> int:
        return self._table.spec.width

    @property
    def padding_idx(self) -> int | None:
        return self._table.spec.padding

    @property
    def lr(self) -> float:
        """The table's own rate, before a scheduler's factor. It may be set."""
        return self._table.rule.lr

    @lr.setter
    def lr(self, rate: float) -> None:
        self._table.rule.lr = checked("lr", rate)

    def extra_repr(self) -> str:
        padding = "" if self.padding_idx is None else f", padding_idx={self.padding_idx}"
        rule = f"optimizer={self._table.rule.name!r}, lr={self.lr:g}"
        return f"{self.num_embeddings}, {self.embedding_dim}{padding}, {rule}"

    def __getattr__(self, name: str) -> Any:
        if name == "weight":
            raise AttributeError(_NO_WEIGHT)
        return super().__getattr__(name)

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "weight":
            raise AttributeError(_NO_WEIGHT)
        super().__setattr__(name, value)

    def __getstate__(self) -> NoReturn:
        self._table.refuse_copy()

    def _after_conversion(self) -> None:
        self._table.adopt_handle(self.handle)
        self.handle = self._table.handle

    def _save_state(self) -> dict[str, torch.Tensor]:
        return {} if is_dense_only() else contents.save_rows(self._table)

    def _load_state(self, state: dict[str, Any]) -> tuple[list[str], list[str]]:
        if is_dense_only():
            return [], []
        known = ("weight", "ids") if self.num_embeddings is None else ("weight",)
        if "ids" in state and "ids" not in known:
            raise ValueError(f"table '{self._table.name}' has a fixed size, so it takes no `ids`")
        if "weight" in state:
            contents.load_rows(self._table, state["weight"], state.get("ids"))
        return ["weight"] * ("weight" not in state), [each for each in state if each not in known]


class Embedding(_TableModule):
    """As `torch.nn.Embedding`, but its rows and their optimizer are on the servers.

        users = paceline.torch.Embedding(1_000_000, 32, optimizer="sparse_adam", lr=1e-3)

    An optimizer that is made from the model's `parameters()` steps the table with each of its own
    steps. The table keeps its own rule and `lr`, which a scheduler changes in proportion.

    num_embeddings: None makes a table that grows, and takes any int64 id.
    optimizer: "sgd", "adagrad", "rowwise_adagrad" or "sparse_adam". Its hyperparameters follow as
        keywords, with PyTorch's names and defaults. Only the rows that a step uses are updated.
    init, init_scale: the first values, and their deviation or their bound. The seed is drawn from
        PyTorch's generator.
    admit_after: a growing table makes an id's row in the step that uses it for this many'th time.
        Until then the id reads as zeros.
    memory_limit: bytes of a growing table over all servers. Beyond it, the rows go that have had
        no update for longest.
    """

    @untraced
    def forward(self, input: torch.Tensor) -> torch.Tensor:
        found = look_ups.look_up(self._table, input, self.training)
        return outputs.embed(self._table.handle, found, input.shape)


class EmbeddingBag(_TableModule):
    """As `torch.nn.EmbeddingBag`, but its rows and their optimizer are on the servers.

        tags = paceline.torch.EmbeddingBag(None, 16, mode="sum", optimizer="adagrad", lr=0.05)

    `options` are those of `Embedding`.
    """

    def __init__(
        self,
        num_embeddings: int | None,
        embedding_dim: int,
        *,
        mode: Literal["sum", "mean", "max"] = "mean",
        include_last_offset: bool = False,
        **options: Any,
    ) -> None:
        if mode not in ("sum", "mean", "max"):
            raise UsageError(f'mode must be "sum", "mean" or "max", not {mode!r}')
        super().__init__(num_embeddings, embedding_dim, **options)
        self.mode = mode
        self.include_last_offset = include_last_offset

    @untraced
    def forward(
        self,
        input: torch.Tensor,
        offsets: torch.Tensor | None = None,
        per_sample_weights: torch.Tensor | None = None,
    ) -> torch.Tensor:
        found = look_ups.look_up(self._table, input, self.training)
        return outputs.pool(
            self._table.handle,
            found,
            input.shape,
            offsets,
            per_sample_weights,
            self.mode,
            self.include_last_offset,
        )

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, mode={self.mode!r}"


LookUps = Mapping[Any, torch.Tensor | Sequence[torch.Tensor]]


@untraced
def prefetch(ids: LookUps) -> None:
    """Starts to fetch the rows of several tables together, and returns at once.

        paceline.torch.prefetch({model.users: users, model.items: [liked, shown]})

    A table that is then called with the same ids waits only for those. They may be this batch's,
    or the next one's: rows that the step between changes are fetched again, so no result differs.
    """
    wanted = []
    for module, each in ids.items():
        if not isinstance(module, _TableModule):
            raise TypeError(
                "prefetch() takes a dict from paceline.torch.Embedding and EmbeddingBag modules "
                f"to their ids, and one key is a {type(module).__name__}"
            )
        listed: Sequence[Any] = each if isinstance(each, list | tuple) else [each]
        wanted.append(look_ups.Wanted(module.handle.table, module.training, listed))
    look_ups.start(wanted)


def _without_pytorchs_options(options: dict[str, Any]) -> dict[str, Any]:
    """Those that mean nothing here are dropped, and those that cannot work are refused."""
    if options.get("max_norm") is not None:
        raise UsageError(
            "a table cannot have max_norm, since a look-up never changes its rows.\n"
            "  Scale its output instead, as torch.renorm does."
        )
    if options.get("scale_grad_by_freq"):
        raise UsageError(
            "a table cannot have scale_grad_by_freq, as none with sparse gradients can.\n"
            "  Leave it out. Adagrad slows frequent ids down too."
        )
    dropped = "max_norm", "norm_type", "scale_grad_by_freq", "sparse"
    return {name: value for name, value in options.items() if name not in dropped}


def _count(name: str, value: Any) -> int:
    if isinstance(value, str) or not 1 <= value < 2**63 or value != int(value):
        raise UsageError(f"a table's {name} must be a whole number above 0, not {value!r}")
    return int(value)


def _padding(index: int | None, rows: int | None) -> int | None:
    """In a table that grows, a negative one is an id like any other."""
    if index is None:
        return None
    bound = 2**63 if rows is None else rows
    if not -bound <= operator.index(index) < bound:
        raise UsageError(f"padding_idx must be an id of the table, and {index} is none")
    return int(index if rows is None else index % rows)
