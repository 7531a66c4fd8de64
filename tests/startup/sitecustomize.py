"""For the processes that tests start. Collecting garbage at the default rate takes a fifth of their imports' time."""

import gc

gc.set_threshold(50_000)
