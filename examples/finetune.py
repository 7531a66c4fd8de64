"""Fine-tune a Llama, Mistral, Qwen2 or Qwen3 on packed samples with megatron-core, at any layout."""

import finetuning
import lightning as L
import torch

from nemo_datastep import MegatronStrategy
from nemo_datastep.megatron import gpt_forward_step, load_pretrained, save_pretrained


class FineTuning(L.LightningModule):
    def __init__(self, name, lr):
        super().__init__()
        self.name, self.lr = name, lr

    def configure_model(self):
        self.model = load_pretrained(self.name)

    def training_step(self, batch):
        return gpt_forward_step(self.model, batch)

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), lr=self.lr)


def main():
    args = finetuning.parse_flags(__doc__, axes=("tp", "pp", "cp", "dp", "vp"))
    module = FineTuning(args.model, args.lr)
    finetuning.fit(module, MegatronStrategy(**args.layout, distributed_optimizer=True), args)
    save_pretrained(module.model, args.out)


if __name__ == "__main__":
    finetuning.run(main)
