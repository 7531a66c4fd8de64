"""Fine-tune a Llama, Mistral, Qwen2 or Qwen3 on packed samples with megatron-core, at any layout."""

import finetuning

from nemo_datastep import MegatronStrategy
from nemo_datastep.megatron import gpt_forward_step, load_pretrained, save_pretrained

RECOMPUTE_EACH_LAYER = {"recompute_granularity": "full", "recompute_method": "uniform", "recompute_num_layers": 1}


class FineTuning(finetuning.Module):
    def configure_model(self):
        self.model = load_pretrained(self.name, **RECOMPUTE_EACH_LAYER if self.recompute else {})

    def training_step(self, batch):
        return gpt_forward_step(self.model, batch)


def main():
    args = finetuning.parse_flags(__doc__, axes=("tp", "pp", "cp", "dp", "vp"))
    module = FineTuning(args.model, args.lr, args.recompute)
    finetuning.fit(module, MegatronStrategy(**args.layout, distributed_optimizer=True), args)
    save_pretrained(module.model, args.out)


if __name__ == "__main__":
    finetuning.run(main)
