"""Train a small megatron-core GPT on the bytes of a text. Every layout gives the same loss."""

import argparse
import re
import sys
from functools import partial
from pathlib import Path
from pydoc_data.topics import topics

from nemo_datastep import BatchError, LayoutError, MegatronStrategy, PackedLoader, ResumeError, newest_checkpoint
from nemo_datastep.megatron import ModelChunks, gpt_forward_step, gpt_layer_spec, init_weights, transformer_config

# isort: split
# These come second because nemo_datastep quiets megatron-core's warnings about optional packages.
import lightning as L
import torch
from lightning.pytorch.callbacks import ModelCheckpoint, TQDMProgressBar
from lightning.pytorch.loggers import CSVLogger
from megatron.core.models.gpt import GPTModel
from torch.utils.data import DataLoader

LENGTH = 128  # tokens in a row
ROWS = 2  # rows in a microbatch
MICROBATCHES = 4  # in a step, over all DP ranks
PACKED_LENGTH = 384  # cp=2, 3 and 4 all divide it
PARAGRAPHS = 8  # in a packed step


class GPT(L.LightningModule):
    def __init__(self, data_step=None):
        super().__init__()
        self.data_step = data_step  # None means default_data_step
        self.model = None

    def configure_model(self):
        if self.model is not None:
            return
        config = transformer_config(
            num_layers=4, hidden_size=64, num_attention_heads=4, hidden_dropout=0.0, attention_dropout=0.0
        )
        build = partial(GPTModel, config, gpt_layer_spec(), 256, LENGTH, position_embedding_type="rope")
        self.model = ModelChunks(build)
        init_weights(self.model, seed=0)

    def training_step(self, batch):
        # Called for each microbatch and chunk. On the last stage this gives per-token losses.
        return gpt_forward_step(self.model, batch)

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), lr=1e-3)


def dense_rows(text):
    windows = (torch.tensor(list(text[start : start + LENGTH + 1])) for start in range(0, len(text) - LENGTH, LENGTH))
    same = {"position_ids": torch.arange(LENGTH), "loss_mask": torch.ones(LENGTH)}
    return [{"tokens": window[:-1], "labels": window[1:], **same} for window in windows]


def paragraphs(text):
    return [{"input_ids": list(paragraph)} for paragraph in re.split(rb"\n\s*\n", text) if len(paragraph) > 1]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--text", type=Path, help="a UTF-8 file (default: Python's help topics)")
    for axis in ("tp", "pp", "cp", "dp", "vp"):
        parser.add_argument(f"--{axis}", type=int, default=1)
    parser.add_argument("--steps", type=int, default=20, help="optimizer steps in total")
    parser.add_argument("--log-dir", type=Path, default=Path("logs"))
    parser.add_argument("--packed", action="store_true", help="pack paragraphs as documents")
    parser.add_argument("--resume", action="store_true", help="go on from the newest whole checkpoint in --log-dir")
    args = parser.parse_args()

    try:
        text = args.text.read_text(encoding="utf-8-sig") if args.text else "\n\n".join(topics.values())
    except (OSError, UnicodeError) as error:
        parser.error(f"cannot read {args.text} as UTF-8 text: {error}")
    rows = (paragraphs if args.packed else dense_rows)(text.encode())
    if not rows:
        parser.error(f"{args.text} is too short for one row of {LENGTH} tokens")
    if args.dp < 1 or (MICROBATCHES % args.dp and not args.packed):
        parser.error(f"--dp must divide the {MICROBATCHES} microbatches of a step")
    if args.steps < 1:
        parser.error("--steps must be 1 or more")
    checkpoint = newest_checkpoint(args.log_dir) if args.resume else None
    if args.resume and checkpoint is None:
        parser.error(f"there is no checkpoint in {args.log_dir} to resume from")

    L.seed_everything(0, verbose=False)
    layout = {axis: getattr(args, axis) for axis in ("tp", "pp", "cp", "dp", "vp")}
    strategy = MegatronStrategy(**layout, microbatches=1 if args.packed else MICROBATCHES // args.dp)
    processes = strategy.topology.world_size
    trainer = L.Trainer(
        strategy=strategy,
        accelerator="cuda" if torch.cuda.device_count() >= processes else "cpu",
        devices=processes,
        max_steps=args.steps,
        gradient_clip_val=1.0,
        logger=CSVLogger(args.log_dir, name=""),
        log_every_n_steps=1,
        callbacks=[ModelCheckpoint(), TQDMProgressBar()],
        enable_model_summary=False,
    )
    if args.packed:
        loader = PackedLoader(rows, max_tokens=PACKED_LENGTH, samples_per_step=PARAGRAPHS, too_long="split")
    else:
        loader = DataLoader(rows, batch_size=ROWS, shuffle=True)
    trainer.fit(GPT(), loader, ckpt_path=checkpoint)


if __name__ == "__main__":
    try:
        main()
    except (BatchError, LayoutError, ResumeError) as error:
        sys.exit(f"error: {error}")
