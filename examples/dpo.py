"""Direct preference optimization on packed pairs.

A line of --data has "chosen" and "rejected". Or each has one sample, and line 1 is chosen over line 2, and so on.
"""

import finetune
import finetuning
import torch.nn.functional as F

from nemo_datastep import BatchError, MegatronStrategy, PackedLoader, ResumeError, current_rank, document_sums
from nemo_datastep.megatron import Frozen, gpt_forward_step, load_pretrained, save_pretrained

BETA = 0.1


def log_probabilities(model, batch):
    output = gpt_forward_step(model, batch, per_token=True)
    return -document_sums(output, batch) if current_rank().is_last else output


class DPO(finetune.FineTuning):
    def configure_model(self):
        super().configure_model()
        self.reference = Frozen(load_pretrained(self.name), log_probabilities)

    def training_step(self, batch):
        output = log_probabilities(self.model, batch)
        if not current_rank().is_last:
            return output
        chosen, rejected = (output - self.reference.output).view(-1, 2).T
        return -F.logsigmoid(BETA * (chosen - rejected)).sum(), len(chosen)


def as_pairs(samples):
    """Each is a list of two, which PackedLoader keeps in one row, the chosen one first."""
    kinds = {type(item) for item in samples}
    if kinds == {list}:
        return samples
    if kinds != {dict}:
        raise BatchError("Either every line must have 'chosen' and 'rejected', or every line must be one sample.")
    if len(samples) % 2:
        raise BatchError(f"The data has {len(samples)} lines, which make no pairs.")
    return [list(pair) for pair in zip(samples[::2], samples[1::2], strict=True)]


def packed_pairs(samples, args):
    return PackedLoader(as_pairs(samples), max_tokens=args.max_tokens, samples_per_step=args.samples_per_step // 2)


def main():
    args = finetuning.parse_flags(__doc__, axes=("tp", "pp", "cp", "dp", "vp"))
    if args.samples_per_step % 2:
        raise BatchError("--samples-per-step must be even, since it counts both sides of a pair.")
    if args.checkpoint and finetuning.flags_of(args.checkpoint).startswith("DPO under"):
        raise ResumeError(
            f"{args.checkpoint} is from the dpo.py of 0.2.0, which reads the pairs in another order. Resume it with "
            "that script, which still runs."
        )

    module = DPO(args.model, args.lr, args.recompute)
    finetuning.fit(module, MegatronStrategy(**args.layout), args, packed_pairs, "DPO on groups")
    save_pretrained(module.model, args.out)


if __name__ == "__main__":
    finetuning.run(main)
