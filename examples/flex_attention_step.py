"""A step that adds a FlexAttention `BlockMask` for this rank's queries: causal, and inside documents.

Documents begin where `position_ids` is 0. Keys and values are whole and in input order, as
`gather_sequence` gives them.
"""

import torch
from torch.nn.attention.flex_attention import create_block_mask

from nemo_datastep import DataStep


class FlexAttentionStep(DataStep):
    def post_dataloading_process(self, raw, rank):
        document = (raw["position_ids"] == 0).cumsum(1)
        rows, length = document.shape
        # Per-token keys are cut like the tokens, so these two say where this rank's queries were.
        places = {"query_document": document, "query_place": torch.arange(length).expand(rows, length)}
        batch = super().post_dataloading_process({**raw, **places}, rank)
        query_document, query_place = batch.pop("query_document"), batch.pop("query_place")
        key_document = document.to(query_place.device, non_blocking=True)

        def visible(row, head, query, key):
            return (query_document[row, query] == key_document[row, key]) & (query_place[row, query] >= key)

        queries = query_place.shape[1]
        batch["block_mask"] = create_block_mask(visible, rows, None, queries, length, query_place.device)
        return batch
