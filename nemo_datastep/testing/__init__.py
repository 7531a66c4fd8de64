"""See and test every rank's data with no GPU and no process group. Names load on first use."""

from typing import TYPE_CHECKING

from nemo_datastep._lazy import loader

if TYPE_CHECKING:
    from nemo_datastep.testing.captured import capture
    from nemo_datastep.testing.faults import check_step
    from nemo_datastep.testing.pretend import as_rank
    from nemo_datastep.testing.resumes import assert_resumes

_HOMES = {"as_rank": "pretend", "assert_resumes": "resumes", "capture": "captured", "check_step": "faults"}
__all__ = ["as_rank", "assert_resumes", "capture", "check_step"]
__getattr__ = loader(__name__, _HOMES)
