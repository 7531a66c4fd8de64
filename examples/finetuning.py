"""What the fine-tuning examples share: their flags, their data, their optimizer and their Trainer."""

import argparse
import sys
from pathlib import Path

import lightning as L
import torch
from lightning.pytorch.callbacks import ModelCheckpoint, TQDMProgressBar
from lightning.pytorch.loggers import CSVLogger

from nemo_datastep import BatchError, LayoutError, PackedLoader, ResumeError, newest_checkpoint
from nemo_datastep.transformers import read_samples
from nemo_datastep.transformers.folder import check_replaceable


class Module(L.LightningModule):
    def __init__(self, name, lr, recompute=False):
        super().__init__()
        self.name, self.lr, self.recompute = name, lr, recompute

    def configure_optimizers(self):
        # The fused kernel needs no second tensor as large as the weights.
        return torch.optim.AdamW(self.parameters(), lr=self.lr, fused=self.trainer.strategy.root_device.type == "cuda")


def positive(text):
    if int(text) < 1:
        raise argparse.ArgumentTypeError("must be 1 or more")
    return int(text)


def parse_flags(description, axes):
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--model", required=True, help="a name on the Hugging Face Hub, or a folder")
    parser.add_argument("--data", required=True, help="a file, a glob, a folder or a name on the Hub")
    parser.add_argument("--out", required=True, type=Path, help="the folder for the trained model")
    parser.add_argument("--log-dir", type=Path, default=Path("logs"), help="for metrics.csv and checkpoints")
    parser.add_argument("--steps", type=positive, default=20, help="optimizer steps in total")
    parser.add_argument("--samples-per-step", type=positive, default=8)
    parser.add_argument("--max-tokens", type=positive, default=3072, help="in a packed row; a multiple of 2 x --cp")
    parser.add_argument("--lr", type=float, default=2e-5)
    for axis in axes:
        parser.add_argument(f"--{axis}", type=positive, default=1)
    parser.add_argument("--recompute", action="store_true", help="run each layer again in the backward pass")
    parser.add_argument("--resume", action="store_true", help="go on from the newest whole checkpoint in --log-dir")
    args = parser.parse_args()
    args.layout = {axis: getattr(args, axis) for axis in axes}
    if args.out.resolve() == Path(args.model).resolve():
        parser.error("--out would replace --model. Choose another folder")
    check_replaceable(args.out)
    args.checkpoint = newest_checkpoint(args.log_dir) if args.resume else None
    if args.resume and args.checkpoint is None:
        parser.error(f"there is no checkpoint in {args.log_dir} to resume from")
    return args


def packed(samples, args):
    loader = PackedLoader(samples, max_tokens=args.max_tokens, samples_per_step=args.samples_per_step)
    if any(isinstance(lengths, list) for lengths in loader.lengths):
        raise BatchError("--data has preferences, and this script would train on the rejected ones too. Use dpo.py.")
    return loader


def fit(module, strategy, args, make_loader=packed, name=None):
    L.seed_everything(0, verbose=False)
    samples = read_samples(args.data, args.model, args.max_tokens)
    for_resuming = ForResuming(args, f"{name or type(module).__name__} under {type(strategy).__name__}")
    processes = strategy.topology.world_size
    on_gpus = torch.cuda.device_count() >= processes
    trainer = L.Trainer(
        strategy=strategy,
        accelerator="cuda" if on_gpus else "cpu",
        devices=processes,
        precision="bf16-mixed" if on_gpus else "32-true",
        max_steps=args.steps,
        logger=CSVLogger(args.log_dir, name=""),
        log_every_n_steps=1,
        # The data may be a step or two long, and a save after each pass would take longer than the training.
        callbacks=[ModelCheckpoint(every_n_train_steps=500), for_resuming, TQDMProgressBar()],
        enable_model_summary=False,
    )
    trainer.fit(module, make_loader(samples, args), ckpt_path=args.checkpoint)
    if trainer.global_step > args.steps:
        raise ResumeError(f"{args.checkpoint} has {trainer.global_step} steps already, more than --steps.")


def flags_of(checkpoint):
    return (checkpoint.parent.parent / "flags.txt").read_text()


class ForResuming(L.Callback):
    """A checkpoint brings its own weights and learning rate, so flags that ask for others would be ignored."""

    def __init__(self, args, trained):
        model = Path(args.model).resolve() if Path(args.model).is_dir() else args.model
        self.flags = f"{trained}, --model {model}, --lr {args.lr}"
        if args.checkpoint is None:
            return
        saved = flags_of(args.checkpoint)
        if saved.partition(" and --data")[0] != self.flags:  # The files of 0.2.0 go on with the data.
            raise ResumeError(
                f"{args.checkpoint} was trained with {saved}. This run has {self.flags}. Give the same, or another "
                "--log-dir."
            )

    def on_train_start(self, trainer, _):
        if trainer.is_global_zero:
            (folder := Path(trainer.checkpoint_callback.dirpath).parent).mkdir(parents=True, exist_ok=True)
            (folder / "flags.txt").write_text(self.flags)

    def on_train_end(self, trainer, _):
        trainer.save_checkpoint(Path(trainer.checkpoint_callback.dirpath, "last.ckpt"))


def run(main):
    try:
        main()
    except (BatchError, LayoutError, ResumeError, OSError) as error:
        sys.exit(f"error: {error}")
