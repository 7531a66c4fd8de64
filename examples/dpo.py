"""Direct preference optimization on packed pairs. Line 1 of --data is chosen over line 2, line 3 over 4, and so on."""

import finetune
import finetuning
import torch.nn.functional as F
from torch.utils.data import DataLoader
from transformers import DataCollatorWithFlattening

from nemo_datastep import BatchError, MegatronStrategy, current_rank, document_sums
from nemo_datastep.megatron import Frozen, gpt_forward_step, load_pretrained, save_pretrained

BETA = 0.1


def log_probabilities(model, batch):
    output = gpt_forward_step(model, batch, per_token=True)
    return -document_sums(output, batch) if current_rank().is_last else output


class DPO(finetune.FineTuning):
    def configure_model(self):
        self.model = load_pretrained(self.name)
        self.reference = Frozen(load_pretrained(self.name), log_probabilities)

    def training_step(self, batch):
        output = log_probabilities(self.model, batch)
        if not current_rank().is_last:
            return output
        chosen, rejected = (output - self.reference.output).view(-1, 2).T
        return -F.logsigmoid(BETA * (chosen - rejected)).sum(), len(chosen)


def rows_of_pairs(samples, max_tokens):
    if len(samples) % 2:
        raise BatchError(f"The data has {len(samples)} lines, which make no pairs.")
    lists = [{key: values.tolist() for key, values in sample.items()} for sample in samples]
    pairs = list(zip(lists[::2], lists[1::2], strict=True))
    for number, pair in enumerate(pairs, 1):
        if sum(len(sample["labels"]) for sample in pair) > max_tokens:
            raise BatchError(f"Pair {number} has more than the {max_tokens} tokens of a row.")
    return DataLoader(pairs, batch_size=None, shuffle=True, collate_fn=DataCollatorWithFlattening())


def main():
    args = finetuning.parse_flags(__doc__, axes=("tp", "pp", "cp", "dp", "vp"))
    module, (rows, rest) = DPO(args.model, args.lr), divmod(args.samples_per_step, 2 * args.dp)
    if rest:
        raise BatchError("--samples-per-step must be a multiple of 2 x --dp, since a row is one pair.")
    finetuning.fit(
        module,
        MegatronStrategy(**args.layout, microbatches=rows),
        args,
        lambda samples: rows_of_pairs(samples, args.max_tokens),
    )
    save_pretrained(module.model, args.out)


if __name__ == "__main__":
    finetuning.run(main)
