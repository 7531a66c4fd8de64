"""What a batch says about its positions and padding is used or refused, also when it changes after the step."""

import pytest
import torch
from models import microbatch, tiny_gpt
from processes import Together
from tuning import chats, folder_of, llama, loss_alone

from nemo_datastep import BatchError, DataStep, MegatronParallel, PackedLoader
from nemo_datastep.megatron import gpt_forward_step, load_pretrained, parallel_run

two_ranks = Together(2)
IDS = torch.tensor([[3, 9, 4, 17, 8, 21, 5, 11]])


def joined(**layout):
    if not torch.distributed.is_initialized():
        torch.distributed.init_process_group("gloo")
    return parallel_run(**layout, cuda=False)


def plain_loss(ids, **inputs):
    return pytest.approx(llama()(ids, labels=ids, **inputs).loss.item(), abs=1e-5)


@two_ranks.test({"cp": 2}, {"pp": 2})
def test_positions_that_start_anywhere_are_served_and_those_that_jump_are_refused(layout):
    with joined(**layout):
        model = MegatronParallel(load_pretrained(folder_of()))
        batch, later = {"input_ids": IDS, "labels": IDS}, torch.arange(100, 108)[None]
        assert model(iter([batch | {"position_ids": later}])).item() == plain_loss(IDS, position_ids=later)
        for positions, token in (([0, 2, 4, 6, 8, 10, 12, 14], 1), ([0, 1, 2, 3, 4, 5, 6, 50], 7)):
            with pytest.raises(BatchError, match=f"do not go up by one at token {token} of row 0"):
                model(iter([batch | {"position_ids": torch.tensor([positions])}]))
        model, restarting = MegatronParallel(tiny_gpt(num_layers=2)), torch.arange(8)[None] % 4
        with pytest.raises(BatchError, match=r"at token 4 .*'cu_seqlens'"):
            model(iter([microbatch(7) | {"position_ids": restarting}]))
        by_boundaries = model(
            iter([microbatch(7) | {"position_ids": restarting, "cu_seqlens": torch.tensor([0, 4, 8])}])
        )
        hidden = ~torch.block_diag(*torch.ones(2, 4, 4, dtype=torch.bool).tril())[None, None]
        by_mask = model(iter([microbatch(7) | {"position_ids": restarting, "attention_mask": hidden}]))
        assert by_mask.item() == pytest.approx(by_boundaries.item(), abs=1e-5)
        padded = model(iter([microbatch(4) | {"position_ids": torch.tensor([[0, 1, 2, 3, 4, 0, 0, 0]])}]))
        assert padded == model(iter([microbatch(4)]))


def hiding_the_last_three(chunk, batch):
    batch["attention_mask"][batch["place"] >= 5] = 0
    return gpt_forward_step(chunk, batch)


def parting_the_row(chunk, batch):
    return gpt_forward_step(chunk, batch | {"position_ids": batch["place"] % 4})


def dropping_the_mask(chunk, batch):
    return gpt_forward_step(chunk, {key: value for key, value in batch.items() if key != "attention_mask"})


@two_ranks.test({"cp": 2}, {"dp": 2})
def test_padding_or_documents_that_change_after_the_step_are_followed_or_refused(layout):
    def loss(forward_step, labels="auto"):
        ids = IDS.roll(rank.dp, 1)
        batch = {
            "input_ids": ids,
            "labels": ids,
            "attention_mask": torch.ones_like(ids),
            "place": torch.arange(8)[None],
        }
        return MegatronParallel(chunks, forward_step=forward_step, data_step=DataStep(labels=labels))(iter([batch]))

    with joined(**layout) as rank:
        chunks = load_pretrained(folder_of())
        with pytest.raises(BatchError, match="'attention_mask' or the documents changed after the data step"):
            loss(hiding_the_last_three, "unshifted")
        assert loss(dropping_the_mask, "unshifted").item() == pytest.approx(loss(gpt_forward_step).item())
        if "cp" in layout:
            with pytest.raises(BatchError, match="changed after the data step"):
                loss(hiding_the_last_three)
            return
        with pytest.raises(BatchError, match="the documents changed after the data step"):
            loss(parting_the_row, "unshifted")
        assert loss(hiding_the_last_three).item() == plain_loss(torch.cat([IDS, IDS.roll(1, 1)])[:, :5])


@two_ranks.test()
def test_packed_samples_of_bare_tokens_train_under_cp():
    with joined(cp=2):
        model = MegatronParallel(load_pretrained(folder_of()))
        bare = [{"tokens": sample["input_ids"]} for sample in chats()]
        for samples in (bare, [one | {"labels": [*one["tokens"][1:], -100]} for one in bare]):
            (rows,) = PackedLoader(samples, max_tokens=32, samples_per_step=12).steps()
            assert model(iter(rows), len(rows)).item() == pytest.approx(loss_alone(llama(), chats()).item(), abs=1e-5)
