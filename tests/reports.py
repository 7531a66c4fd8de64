"""What `inspect` reports on given batches."""

from nemo_datastep import Topology, default_data_step
from nemo_datastep.cli.build import build
from nemo_datastep.cli.report import Options
from nemo_datastep.testing.found import Found, ModelFacts


def report_of(batches, topology=None, step=default_data_step, **options):
    found = Found(batches, "a test", topology or Topology(), lambda: ModelFacts(data_step=step))
    return build(found, Options("train.py", **options))
