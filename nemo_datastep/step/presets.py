"""Steps for the batches of NeMo's and megatron-core's model families. Add to one with `.extend(...)`."""

from __future__ import annotations

from typing import Any

from nemo_datastep.errors import BatchError
from nemo_datastep.step.data_step import DataStep
from nemo_datastep.step.field import Field
from nemo_datastep.topology import Rank

gpt = DataStep(
    # megatron-core's GPT hides a token with True in both masks, so padding can extend them.
    fields={"attention_mask": Field(seq_dim="auto", pad=True), "padding_mask": Field(seq_dim=1, pad=True)},
    required=("tokens", "labels", "loss_mask"),
)

bert = DataStep(
    # The embedding reads `types`, so it goes to the first stage, as the conventions have it.
    fields={"is_random": Field(on="last"), "truncated": Field(on="last")},
    required=("text", "padding_mask", "labels", "loss_mask"),
)


class T5Step(DataStep):
    """Also turns the dataset's [B, S] masks (1 keeps a token) into those that `T5Model` reads."""

    _is_built_in = True

    def post_dataloading_process(self, raw: Any, rank: Rank) -> Any:
        batch = super().post_dataloading_process(raw, rank)
        encoder, decoder = (batch[key][:, None, None] < 0.5 for key in ("enc_mask", "dec_mask"))
        return {**batch, "enc_mask": encoder, "dec_mask": None, "enc_dec_mask": (decoder, encoder)}


t5 = T5Step(
    fields={
        "text_enc": Field(on="first", seq_dim=1, sequence="encoder"),
        "enc_mask": Field(seq_dim=1, sequence="encoder"),
        "text_dec": Field(on="first", seq_dim=1),
        "dec_mask": Field(seq_dim=1),
        "truncated": Field(on="last"),
    },
    required=("text_enc", "text_dec", "enc_mask", "dec_mask", "labels", "loss_mask"),
)

vlm = DataStep(
    # Every stage finds the image tokens for its mask, and the model cuts once it has merged the images in.
    fields=dict.fromkeys(("tokens", "input_ids", "token_type_ids"), Field(seq_dim=1)),
    split=None,
    required=("tokens|input_ids",),
)

embedding = DataStep(
    # Labels belong to rows, and pooling over added padding would change the embedding.
    fields={"labels": Field(on="last")},
    pad=False,
    required=("input_ids", "attention_mask"),
)

_VIDEOS = ("video", "video_latent", "noise_latent", "pos_ids")


class DiffusionStep(DataStep):
    """Refuses to cut a [B, C, T, H, W] video on its channels, which can be as many as its frames."""

    _is_built_in = True

    def post_dataloading_process(self, raw: Any, rank: Rank) -> Any:
        for key in _VIDEOS if rank.topology.cp > 1 else ():
            if getattr(raw.get(key), "ndim", 0) > 3 and self.fields[key].seq_dim == 1:
                raise BatchError(
                    f"'{key}' is {list(raw[key].shape)}, and the preset expects patches, [B, S, D]. To cut the "
                    f'frames of [B, C, T, H, W]: presets.diffusion.extend({{"{key}": Field(seq_dim=2)}}).'
                )
        return super().post_dataloading_process(raw, rank)


diffusion = DiffusionStep(
    fields={
        **dict.fromkeys((*_VIDEOS, "loss_mask"), Field(seq_dim=1)),
        **dict.fromkeys(("t5_text_embeddings", "t5_text_mask", "seq_len_q", "seq_len_kv"), Field()),
        **dict.fromkeys(("padding_mask", "image_size", "fps", "num_frames", "latent_shape"), Field()),
    },
    split="contiguous",
    pad=False,
    required=("video", "loss_mask"),
)
