"""In a GAN or in reinforcement learning a rising loss is normal, so by default it is not called a divergence."""

import sys

_RL_PACKAGES = ("gym", "gymnasium", "dm_env", "pettingzoo", "torchrl")


def divergence_default(*, loss_may_rise: bool) -> dict[str, str]:
    loss_may_rise |= any(name in sys.modules for name in _RL_PACKAGES)
    return {"on_divergence": "ignore" if loss_may_rise else "warn"}
