"""`MegatronStrategy`, and the pieces of Lightning that it replaces."""

import nemo_datastep.megatron  # noqa: F401  (it quiets megatron-core, so it comes before that is imported)
