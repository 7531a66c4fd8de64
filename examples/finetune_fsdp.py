"""Fine-tune a transformers model on packed samples, under FSDP2 with context parallelism."""

import finetuning
import lightning as L
import torch
from torch.distributed.fsdp import fully_shard
from transformers import AutoModelForCausalLM

from nemo_datastep import FSDP2Strategy
from nemo_datastep.transformers import causal_lm_step, save_sharded, use_packed_attention


class FineTuning(L.LightningModule):
    def __init__(self, name, lr):
        super().__init__()
        self.name, self.lr = name, lr

    def configure_model(self):
        model = AutoModelForCausalLM.from_pretrained(self.name, dtype=torch.float32, trust_remote_code=False)
        self.model = use_packed_attention(model).train()
        layers = [module for module in model.modules() if type(module).__name__ in model._no_split_modules]
        for module in (*layers, model):
            fully_shard(module, mesh=self.device_mesh["data_parallel"])

    def training_step(self, batch):
        return causal_lm_step(self.model, batch)

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), lr=self.lr)


def main():
    args = finetuning.parse_flags(__doc__, axes=("cp", "dp"))
    module = FineTuning(args.model, args.lr)
    finetuning.fit(module, FSDP2Strategy(**args.layout), args)
    save_sharded(module.model, args.out)


if __name__ == "__main__":
    finetuning.run(main)
