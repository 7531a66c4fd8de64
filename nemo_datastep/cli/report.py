"""What `inspect` found, as plain values. The script's process makes it, and the command draws it."""

from __future__ import annotations

from dataclasses import dataclass, field


@dataclass
class Options:
    """Those of the command. `batches` is how many are shown."""

    script: str
    batches: int = 1
    dp_rank: int = 0
    sizes: dict[str, int] = field(default_factory=dict)
    step: str | None = None
    labels: str | None = None
    tokenizer: str | None = None
    vocab_size: int | None = None
    allow: list[str] = field(default_factory=list)


@dataclass
class TensorInfo:
    key: str
    shape: list[int]
    dtype: str
    bytes: int


@dataclass
class RankKind:
    """Ranks that get the same keys, shapes and dtypes."""

    stages: list[int]
    cp_ranks: list[int]
    tensors: list[TensorInfo]


@dataclass
class RankTokens:
    cp: int
    valid: int
    masked: int
    padding: int
    picture: str


@dataclass
class Ownership:
    """Counts for the whole batch, and a picture of its packed rows or of its first dense row."""

    rows: int
    length: int
    documents: int | None
    pictured_tokens: int
    document_starts: str
    ranks: list[RankTokens]


@dataclass
class TextRun:
    text: str
    trained: bool


@dataclass
class Excerpt:
    tokens: int
    runs: list[TextRun]


@dataclass
class Turn:
    """A trained span of a document that is not all trained, after the end of what precedes it. Both count from 1."""

    document: int
    number: int
    tokens: int
    context: str
    text: str


@dataclass
class Turns:
    """Of the `count` in a batch, the first."""

    count: int
    shown: list[Turn]


@dataclass
class StepFault:
    kind: str
    key: str
    detail: str
    message: str


@dataclass
class BatchReport:
    ranks: list[RankKind]
    tokens: Ownership | None
    text: Excerpt | None
    turns: Turns | None
    faults: list[StepFault]


@dataclass
class PlanReport:
    """`ranks[dp][microbatch]` are the lengths of a row's documents."""

    max_tokens: int
    ranks: list[list[list[int]]]
    real_token_share: float
    imbalance: float


@dataclass
class Finding:
    """A mistake in the data if `fails`, and otherwise something that may be meant. It names the first place."""

    kind: str
    fails: bool
    message: str
    fix: str
    batch: int
    key: str | None = None
    row: int | None = None
    position: int | None = None
    context: str | None = None


@dataclass
class Bin:
    shortest: int
    longest: int
    samples: int


@dataclass
class Lengths:
    """`slots` count the padding too. `trained` is `None` without a label or weight for each token."""

    samples: int
    tokens: int
    slots: int
    trained: int | None
    histogram: list[Bin]


@dataclass
class Report:
    script: str
    asked_batches: int
    dp_rank: int
    source: str
    layout: dict[str, int]
    step: str
    plan: PlanReport | None
    batches: list[BatchReport]
    judged_batches: int
    lengths: Lengths | None
    findings: list[Finding]
    checked: list[str]
    not_checked: dict[str, str]  # with the reason

    @property
    def failures(self) -> int:
        return sum(len(batch.faults) for batch in self.batches) + sum(one.fails for one in self.findings)
