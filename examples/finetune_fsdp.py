"""Fine-tune a transformers model on packed samples, under FSDP2 with context parallelism."""

import finetuning

from nemo_datastep import FSDP2Strategy
from nemo_datastep.transformers import causal_lm_step, load_sharded, save_sharded


class FineTuning(finetuning.Module):
    def configure_model(self):
        self.model = load_sharded(self.name, self.device_mesh["data_parallel"], recompute=self.recompute)

    def training_step(self, batch):
        return causal_lm_step(self.model, batch)


def main():
    args = finetuning.parse_flags(__doc__, axes=("cp", "dp"))
    module = FineTuning(args.model, args.lr, args.recompute)
    finetuning.fit(module, FSDP2Strategy(**args.layout), args)
    save_sharded(module.model, args.out)


if __name__ == "__main__":
    finetuning.run(main)
