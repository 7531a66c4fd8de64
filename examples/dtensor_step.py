"""A step that returns `DTensor`s on a ("dp", "cp") device mesh, for batches of [B, S, ...] tensors."""

from dataclasses import dataclass

from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Shard

from nemo_datastep import DataStep, Topology


@dataclass(frozen=True)
class DTensorStep(DataStep):
    split: str = "contiguous"  # Shard(1) means consecutive pieces; a zigzag would come back out of order
    mesh: DeviceMesh | None = None

    def post_dataloading_process(self, raw, rank):
        dp, cp = self.mesh["dp"], self.mesh["cp"]
        rank = Topology(dp=dp.size(), cp=cp.size()).rank(
            dp=dp.get_local_rank(), cp=cp.get_local_rank(), device=self.mesh.device_type
        )
        batch = super().post_dataloading_process(raw, rank)
        placements = [Shard(0), Shard(1)]
        return {key: DTensor.from_local(share, self.mesh, placements) for key, share in batch.items()}
