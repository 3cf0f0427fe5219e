"""What the guard adds to a step of GPT-2-small under bfloat16 autocast on a CUDA device. The target is 2%."""

import torch

from benchmarks.steps import guarded, repeated
from benchmarks.timing import print_ratios, take_turns
from benchmarks.workloads import Workload, gpt2


def gpt2_small() -> Workload:
    work = gpt2(layers=12, width=768, heads=12, vocabulary=50257, batch_size=8, length=1024, device="cuda")
    optimizer = torch.optim.AdamW(work.model.parameters(), lr=1e-4, fused=True)
    return work._replace(optimizer=optimizer, loss_fn=torch.autocast("cuda", torch.bfloat16)(work.loss_fn))


def ten_steps(step):
    """The unguarded loop may run ahead of the device within these, as it would in training."""

    def run():
        repeated(step, 10)()
        torch.cuda.synchronize()

    return run


def main() -> None:
    if not torch.cuda.is_available():
        print("\nThe GPU benchmark was not run: there is no CUDA device.")
        return
    # An open guard slows all training in its process, and CUDA does not survive a fork. So the baseline runs first.
    seconds = take_turns({"no guard": ten_steps(gpt2_small().step)}, rounds=20, warm_up=2)
    step = guarded(gpt2_small())
    with step.guard:
        seconds |= take_turns({"surefoot": ten_steps(step)}, rounds=20, warm_up=2)
    title = f"Ten healthy steps of GPT-2-small on {torch.cuda.get_device_name()}"
    print_ratios(title, seconds, against="no guard")


if __name__ == "__main__":
    main()
