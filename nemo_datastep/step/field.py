"""What a key of a batch means: `Field`, and the conventional names."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from nemo_datastep._values import hyperparameter
from nemo_datastep.topology import Rank

IGNORE_INDEX = -100
_PLACES = ("first", "last", "mtp", "all")


@hyperparameter
@dataclass(frozen=True)
class Field:
    """How one key is routed, cut and padded.

    on: the stages that need it: "first", "last", "mtp", "all", or a tuple of them. Others get `None`.
    seq_dim: the axis to cut under CP. `None` never cuts; "auto" goes by the key's name and shape.
    host: stay on the CPU.
    pad: the value for padding. By default labels get -100, positions keep counting, the rest gets 0.
    sequence: keys with the same name here share a length. An encoder's keys can have their own.
    """

    on: Any = "all"  # OmegaConf, which writes Lightning's hyperparameters, fails on a union with a tuple
    seq_dim: int | str | None = None
    host: bool = False
    pad: bool | int | float | None = None
    sequence: str = ""

    def __post_init__(self) -> None:
        if not isinstance(self.on, str):
            object.__setattr__(self, "on", tuple(self.on))  # YAML gives tuples back as lists
        if not self._places or any(place not in _PLACES for place in self._places):
            raise ValueError(f"Field(on={self.on!r}): use one of {_PLACES}, or a tuple of them.")
        if self.seq_dim not in (None, "auto") and type(self.seq_dim) is not int:
            raise ValueError(f"Field(seq_dim={self.seq_dim!r}): use an axis number, 'auto' or None.")

    @property
    def _places(self) -> tuple[str, ...]:
        return (self.on,) if isinstance(self.on, str) else self.on

    def needed_on(self, rank: Rank) -> bool:
        here = {"all": True, "first": rank.is_first, "last": rank.is_last, "mtp": rank.has_mtp}
        return any(here[place] for place in self._places)


TOKENS = ("tokens", "input_ids", "input", "text", "inputs_embeds", "token_type_ids", "types")
POSITIONS = ("position_ids", "positions")
LABELS = ("labels", "shift_labels")
TARGETS = (*LABELS, "loss_mask")
MASKS = ("attention_mask", "padding_mask")

# Boundaries of packed rows. The plain names count padding unless a padded twin is there to do so.
PLAIN_BOUNDARIES = ("cu_seqlens", "cu_seqlens_q", "cu_seqlens_kv", "cu_seq_lens_q", "cu_seq_lens_k")
PADDED_BOUNDARIES = ("cu_seqlens_padded", "cu_seqlens_q_padded", "cu_seqlens_kv_padded")
UNPADDED_BOUNDARIES = "cu_seqlens_unpadded"
BOUNDARIES = (*PLAIN_BOUNDARIES, *PADDED_BOUNDARIES, UNPADDED_BOUNDARIES)
MAXIMA = ("max_seqlen", "max_seqlen_q", "max_seqlen_kv", "max_length_q", "max_length_k")
ARGMINS = ("cu_seqlens_argmin", "cu_seqlens_unpadded_argmin")
SUMMARIES = (*MAXIMA, *ARGMINS)

MEDIA = (
    *("image", "images", "imgs", "media", "pixel_values", "pixel_values_videos", "pixel_mask"),
    *("pixel_attention_mask", "image_grid_thw", "video_grid_thw", "second_per_grid_ts", "image_sizes"),
    *("num_tiles", "num_image_tiles", "num_media_tiles", "aspect_ratio_ids", "aspect_ratio_mask"),
    *("audio", "audios", "audio_signal", "audio_signal_length", "audio_lengths", "audio_values"),
    *("input_features", "input_features_mask", "input_values", "feature_attention_mask"),
)

UNKNOWN = Field(seq_dim="auto")
CONVENTIONS: dict[str, Field] = {
    **dict.fromkeys(TOKENS, Field(on=("first", "mtp"), seq_dim=1)),
    **dict.fromkeys(POSITIONS, Field(seq_dim=-1)),
    **dict.fromkeys(LABELS, Field(on="last", seq_dim="auto")),
    "loss_mask": Field(on=("last", "mtp"), seq_dim="auto"),
    **dict.fromkeys(MASKS, Field(seq_dim="auto")),
    **dict.fromkeys(BOUNDARIES + MEDIA, Field()),
    **dict.fromkeys(SUMMARIES, Field(host=True)),
}
