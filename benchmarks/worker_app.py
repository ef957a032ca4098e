import os
import pickle
from pathlib import Path

from benchmarks.tasks import make_app

_config = Path(os.environ["SITE_CONFIG"])
app = make_app(pickle.loads(_config.read_bytes()), _config.parent)
