"""The public names that need only torch.

They load together, so that any one of them makes checkpoints holding steps and stages safe to open.
"""

from nemo_datastep.errors import BatchError, DataExhausted, LayoutError, ResumeError
from nemo_datastep.feed.checks import Checks
from nemo_datastep.feed.round_robin import RoundRobin
from nemo_datastep.feed.staged import DataStage, StagedLoader
from nemo_datastep.live import current_rank, use_mesh
from nemo_datastep.packing.loader import PackedLoader
from nemo_datastep.packing.plan import plan_step
from nemo_datastep.step import presets
from nemo_datastep.step.data_step import DataStep, default_data_step, next_batch
from nemo_datastep.step.field import Field
from nemo_datastep.step.packed_params import packed_seq_params
from nemo_datastep.step.sequence import gather_sequence, split_sequence
from nemo_datastep.step.sums import document_sums
from nemo_datastep.topology import Rank, Topology
