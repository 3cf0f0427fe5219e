"""All private API of torch and the frameworks. None of it is looked up on import: see `probing.Feature`."""

import torch

from surefoot._versions import check_version

check_version("torch", str(torch.__version__))
