"""`vggzoo train` with channels-last torch in the engine's place: the same pictures, crops and dropout.

python -m benchmarks.train_in_torch RECIPE DATA --out DIR --precision fp32
"""

import sys
from unittest.mock import patch

from vggzoo.cli.main import main

if __name__ == "__main__":
    with patch("vggzoo.training.learner.runs_on_engine", return_value=False):
        main(["train", *sys.argv[1:]])
